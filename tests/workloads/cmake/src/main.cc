#include <cstdio>

extern "C" int answer();

int main() {
  std::puts(__FILE__);
  return answer() != 42;
}
