// float16 and bfloat16, rounded to nearest even as a GPU rounds. Some of Paddle's host conversions truncate.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace virt {

template <class To, class From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct BFloat16 {
  uint16_t bits;

  explicit BFloat16(float value) {
    const auto wide = BitCast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return BitCast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  explicit Float16(float value) {
    const float size = std::fabs(value);
    const auto wide = BitCast<uint32_t>(size);
    if (std::isnan(value)) {
      bits = 0x7fff;
    } else if (size >= 65520.f) {
      bits = 0x7c00;
    } else if (size < 0x1p-14f) {  // beside 0.5, a float's last bit is worth 2^-24, as a subnormal's is
      bits = BitCast<uint32_t>(size + 0.5f) - BitCast<uint32_t>(0.5f);
    } else {
      bits = (wide - kRebias + 0xfff + (wide >> 13 & 1)) >> 13;
    }
    bits |= std::signbit(value) << 15;
  }
  operator float() const {
    const uint32_t size = bits & 0x7fff;
    const float value = size < 0x400    ? size * 0x1p-24f
                        : size < 0x7c00 ? BitCast<float>((size << 13) + kRebias)
                                        : BitCast<float>(size << 13 | 0x7f800000);
    return bits & 0x8000 ? -value : value;
  }

 private:
  static constexpr uint32_t kRebias = (127 - 15) << 23;
};

}  // namespace virt
