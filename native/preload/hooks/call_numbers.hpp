// The numbers of system calls that older headers lack. They are the same on every processor.
#pragma once

namespace ebbtide::preload {

inline constexpr long kPidfdSendSignal = 424, kIoUringSetup = 425, kIoUringEnter = 426,
                      kIoUringRegister = 427, kPidfdOpen = 434, kClone3 = 435, kCloseRange = 436,
                      kOpenat2 = 437, kFaccessat2 = 439, kProcessMadvise = 440, kEpollPwait2 = 441,
                      kFutexWaitv = 449, kFchmodat2 = 452;

}  // namespace ebbtide::preload
