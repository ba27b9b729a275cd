// Loads the compression libraries once the process starts to page, so that other processes pay
// nothing for them. That needs the dynamic loader's lock, which the program may hold for long. So
// it happens on a thread of its own, which nothing waits for.
#pragma once

namespace ebbtide::preload {

// For the budget monitor's thread, with signals blocked. Calls after the first do nothing.
void start_loading_codecs();

// A fork must not copy the dynamic loader's records while they are half changed. The first of these
// waits for a load that is under way, and keeps another from starting until the second.
void suspend_codec_loading();
void resume_codec_loading();
// In the child, where a loading thread is gone.
void forget_codec_loading();

}  // namespace ebbtide::preload
