// Memory that the kernel or a device goes on using by its physical address. Moving its frame would
// send their reads and writes to some other block, silently. Where we see the registration, the
// memory is wired. Where we could not, the way there is closed, unless the user vouches for it.
#pragma once

namespace ebbtide::guest {

// False, with errno set and a message, for a facility that must not be used.
bool may_use(const char* facility, int refusal);
bool may_open(const char* path);

// Our hook, if dlsym has found a driver's registration call; otherwise `function`.
void* redirect_registration(const char* name, void* function);

}  // namespace ebbtide::guest
