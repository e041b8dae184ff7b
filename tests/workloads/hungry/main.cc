#include <cstdio>

unsigned red(), green(), blue();

int main() { std::printf("%08x %08x %08x\n", red(), green(), blue()); }
