// Loads a model from `torchsmith model export`, and compares what it returns with what it returned in Python.
#pragma once

#include <torch/script.h>

#include <functional>
#include <iosfwd>
#include <stdexcept>
#include <string>
#include <vector>

using Tensors = std::vector<at::Tensor>;

struct InputError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

struct Difference {
  std::string name;
  double largest;  // Infinite if there is a `mismatch`.
  double tolerance;
  std::string mismatch;  // What no number expresses, such as another shape, or a NaN on one side only.

  bool is_within_tolerance() const { return mismatch.empty() && largest <= tolerance; }
};

// The inputs that a model was exported with, and the outputs that Python got for them.
class Example {
 public:
  // For a file from elsewhere, it is empty.
  explicit Example(const std::string& path);

  // New copies, since a model may write into its inputs.
  Tensors inputs() const;

  // Throws InputError unless the model was exported for such inputs.
  void check(const Tensors& inputs) const;

  // One entry for each output. Without `tolerance`, each has the one that was stored with it.
  std::vector<Difference> compare(const Tensors& outputs, double tolerance = -1) const;

  // "every" call gives Python's outputs, only the "first" if the model has state, or "none" if it is random.
  const std::string& compared() const { return compared_; }

 private:
  struct Entry {
    std::string name, device;
    at::Tensor tensor;
    std::vector<std::string> dynamic;
    double tolerance;
  };
  struct Dimension {
    std::string name;
    int64_t min, max;
  };

  std::string compared_ = "none";
  std::vector<Entry> inputs_, outputs_;
  std::vector<Dimension> dimensions_;
};

// An AOTInductor package or a TorchScript file. Inputs and outputs are in the order that `torchsmith model show` lists.
class Model {
 public:
  explicit Model(const std::string& path);

  // It checks the inputs first: a package would read past the end of a tensor that is too small.
  Tensors operator()(const Tensors& inputs) const;

  // Runs the example, and prints each output's largest difference from Python. Call it before any other input.
  bool matches_python(std::ostream& out) const;

  const Example example;

 private:
  std::function<Tensors(const Tensors&)> run_;
};
