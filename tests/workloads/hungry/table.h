#pragma once

// The table is computed at compile time. GCC takes a few seconds and several hundred MiB for one.
template <unsigned Seed>
struct Table {
  static constexpr int kRows = 1200;
  unsigned sum = 0;

  constexpr Table() {
    unsigned cells[kRows][500] = {};
    unsigned state = Seed;
    for (auto& row : cells) {
      for (auto& cell : row) cell = state = state * 1664525 + 1013904223;
      sum += row[499];
    }
  }
};
