#include "table.h"

unsigned green() {
  constexpr Table<2> table;
  return table.sum;
}
