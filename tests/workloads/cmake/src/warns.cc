#include <string>

#include "warns.h"

std::string greeting() {
  DECLARE(unused);
  return "hello";
}
