#include "model.h"

#include <iostream>

int main(int argc, char** argv) {
  try {
    return argc == 2 && Model(argv[1]).matches_python(std::cout) ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
