// The memory of each card, which all of a machine's processes share, and its compute mode.
#pragma once

#include <cstddef>

namespace virt::cards {
size_t Capacity();
size_t Available(int card);
// False if the card has no room. Throws if it is another process's alone.
bool Take(int card, size_t bytes);
void Return(int card, size_t bytes);
}  // namespace virt::cards
