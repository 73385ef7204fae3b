#include "model.h"

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: " << argv[0] << " MODEL\n";
    return 2;
  }
  try {
    Model model(argv[1]);
    // This is what makes `torchsmith bundle --verify` fail if the outputs are not Python's.
    if (!model.matches_python(std::cout)) return 1;

    // Put your own tensors here. The model has these:
MODEL_SIGNATURE_
    Tensors outputs = model(model.example.inputs());
    for (const auto& output : outputs) std::cout << "output " << output.sizes() << "\n";
  } catch (const std::exception& error) {
    // Windows would not show the message of an uncaught exception.
    std::cerr << error.what() << "\n";
    return 1;
  }
}
