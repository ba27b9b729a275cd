// Lets a test call current_site through ctypes, which releases the GIL unless told otherwise.
#include <array>
#include <atomic>
#include <cstdlib>
#include <string>

#include "preload/python/lines.hpp"

namespace {

auto& texts = *new std::array<std::string, 1 << 16>;
std::atomic<unsigned> definitions{0};

void define(std::uint32_t site, std::string_view text) {
  texts.at(site) = text;
  ++definitions;
}

}  // namespace

extern "C" {

const char* site_text() { return texts.at(ebbtide::preload::current_site(define)).c_str(); }
unsigned site_number() { return ebbtide::preload::current_site(define); }
unsigned definition_count() { return definitions; }
void forget() { ebbtide::preload::forget_sites(); }

void ask_for_ever() {
  while (true) site_text();
}
}
