#include "table.h"

unsigned red() {
  constexpr Table<1> table;
  return table.sum;
}
