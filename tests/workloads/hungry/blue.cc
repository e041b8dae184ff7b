#include "table.h"

unsigned blue() {
  constexpr Table<3> table;
  return table.sum;
}
