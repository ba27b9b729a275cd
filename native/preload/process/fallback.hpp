// A process that cannot safely page all of its memory pages only large blocks and file mappings.
// It says why, but not before it has joined the job: most short programs never page at all.
//
// A cause is a string literal that completes the message, and ends with a full stop.
#pragma once

namespace ebbtide::preload {

// For a process that has paged no more than that from its start. Signal-safe.
void note_fallback(const char* cause);

// For a process whose memory a device may come to use unseen. New small blocks and anonymous
// mappings are not paged. Those mappings that it has go to the kernel, if the budget has room.
// This takes the allocators' locks, and so the caller holds none.
void fall_back(const char* cause);

// Call this once the process has joined.
void report_fallback();

}  // namespace ebbtide::preload
