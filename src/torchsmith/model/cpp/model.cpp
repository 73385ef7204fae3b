#include "model.h"

#if __has_include(<torch/csrc/inductor/aoti_package/model_package_loader.h>)
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#define HAS_PACKAGE_LOADER
#endif

#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <ostream>

#include "stored_example.h"

// On the CPU this file calls no operator but at::empty, so that it adds nothing to a selective build of libtorch.
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

const std::pair<const char*, at::ScalarType> kTypes[] = {
    {"float32", at::kFloat},          {"float64", at::kDouble}, {"float16", at::kHalf}, {"bfloat16", at::kBFloat16},
    {"int64", at::kLong},             {"int32", at::kInt},      {"int16", at::kShort},  {"int8", at::kChar},
    {"uint8", at::kByte},             {"bool", at::kBool},      {"complex64", at::kComplexFloat},
    {"complex128", at::kComplexDouble},
};

std::string name_of(at::ScalarType type) {
  for (const auto& known : kTypes)
    if (known.second == type) return known.first;
  return c10::toString(type);
}

at::ScalarType type_named(const std::string& name) {
  for (const auto& known : kTypes)
    if (known.first == name) return known.second;
  throw std::runtime_error("the stored example has the unknown type " + name);
}

// As in float32[batch, 3].
std::string described(const at::Tensor& tensor, const std::vector<std::string>& dynamic = {}) {
  if (!tensor.defined()) return "an undefined tensor";
  std::string text = name_of(tensor.scalar_type()) + "[";
  for (size_t dim = 0; dim < tensor.sizes().size(); ++dim) {
    bool is_named = dim < dynamic.size() && !dynamic[dim].empty();
    text += (dim ? ", " : "") + (is_named ? dynamic[dim] : std::to_string(tensor.sizes()[dim]));
  }
  return text + "]";
}

at::Tensor filled(at::IntArrayRef shape, at::ScalarType type, const void* data, size_t size) {
  auto tensor = at::empty(shape, at::TensorOptions(type));
  if (tensor.nbytes() != size) throw std::runtime_error("the stored example is damaged");
  if (size) std::memcpy(tensor.data_ptr(), data, size);
  return tensor;
}

// A tensor's numbers in the order of its indices, whatever its strides. A complex number counts as two.
class Numbers {
 public:
  explicit Numbers(const at::Tensor& tensor)
      : tensor_(tensor.is_cpu() ? tensor : tensor.cpu()), parts_(tensor.is_complex() ? 2 : 1) {
    if (tensor_.is_conj() || tensor_.is_neg()) tensor_ = tensor_.clone();
  }

  int64_t size() const { return tensor_.numel() * parts_; }

  template <class Number>
  Number get(int64_t index) const {
    int64_t offset = 0, rest = index / parts_;
    for (auto dim = tensor_.sizes().size(); dim--; rest /= tensor_.sizes()[dim])
      offset += rest % tensor_.sizes()[dim] * tensor_.strides()[dim];
    return static_cast<const Number*>(tensor_.data_ptr())[offset * parts_ + index % parts_];
  }

  double operator[](int64_t index) const {
    switch (tensor_.scalar_type()) {
      case at::kFloat: case at::kComplexFloat: return get<float>(index);
      case at::kDouble: case at::kComplexDouble: return get<double>(index);
      case at::kHalf: return static_cast<float>(get<at::Half>(index));
      case at::kBFloat16: return static_cast<float>(get<at::BFloat16>(index));
      case at::kLong: return static_cast<double>(get<int64_t>(index));
      case at::kInt: return get<int32_t>(index);
      case at::kShort: return get<int16_t>(index);
      case at::kChar: return get<int8_t>(index);
      case at::kByte: case at::kBool: return get<uint8_t>(index);
      default: throw std::runtime_error("cannot read " + described(tensor_));
    }
  }

 private:
  at::Tensor tensor_;
  int64_t parts_;
};

Difference difference(const std::string& name, const at::Tensor& got, const at::Tensor& wanted, double tolerance) {
  if (!got.defined() || got.scalar_type() != wanted.scalar_type() || got.sizes() != wanted.sizes())
    return {name, kInfinity, tolerance, "is " + described(got) + ", and in Python it was " + described(wanted)};
  Numbers ours(got), pythons(wanted);
  double largest = 0;
  for (int64_t index = 0; index < ours.size(); ++index) {
    double one = ours[index], other = pythons[index];
    // A double cannot tell large integers apart.
    if (got.scalar_type() == at::kLong && ours.get<int64_t>(index) != pythons.get<int64_t>(index))
      largest = std::max(largest, 1.0);
    if (one == other || (std::isnan(one) && std::isnan(other))) continue;
    if (!std::isfinite(one - other))
      return {name, kInfinity, tolerance, c10::str("has ", one, " at element ", index, ", where Python had ", other)};
    largest = std::max(largest, std::abs(one - other));
  }
  return {name, largest, tolerance, ""};
}

void flatten(const c10::IValue& value, Tensors& tensors) {
  if (value.isTensor()) {
    tensors.push_back(value.toTensor());
  } else if (value.isTuple()) {
    for (const auto& item : value.toTuple()->elements()) flatten(item, tensors);
  } else if (value.isList()) {
    for (const auto& item : value.toListRef()) flatten(item, tensors);
  } else if (value.isGenericDict()) {
    for (const auto& item : value.toGenericDict()) flatten(item.value(), tensors);
  } else if (value.isDouble()) {
    double number = value.toDouble();
    tensors.push_back(filled({}, at::kDouble, &number, sizeof number));
  } else if (value.isInt()) {
    int64_t number = value.toInt();
    tensors.push_back(filled({}, at::kLong, &number, sizeof number));
  } else if (value.isBool()) {
    bool truth = value.toBool();
    tensors.push_back(filled({}, at::kBool, &truth, sizeof truth));
  }
}

std::function<Tensors(const Tensors&)> load_torchscript(const std::string& path) {
  auto module = torch::jit::load(path);
  if (module.hasattr("training")) module.eval();
  return [module](const Tensors& inputs) mutable {
    Tensors outputs;
    flatten(module.forward(std::vector<c10::IValue>(inputs.begin(), inputs.end())), outputs);
    return outputs;
  };
}

std::function<Tensors(const Tensors&)> load_package(const std::string& path) {
#ifdef HAS_PACKAGE_LOADER
  auto package = std::make_shared<torch::inductor::AOTIModelPackageLoader>(path);
  return [package](Tensors inputs) {
    // Its code was compiled for the strides of contiguous tensors.
    for (auto& input : inputs) input = input.contiguous();
    auto outputs = package->run(inputs);
    // These stand for Python's None.
    auto is_none = [](const at::Tensor& output) { return !output.defined(); };
    outputs.erase(std::remove_if(outputs.begin(), outputs.end(), is_none), outputs.end());
    return outputs;
  };
#else
  throw std::runtime_error(path + " is an AOTInductor package, which needs libtorch 2.6 or newer");
#endif
}

}  // namespace

Example::Example(const std::string& path) {
  stored::Archive archive(path);
  if (!archive.has("example.json")) return;
  auto facts = stored::Json::parse(archive.read("example.json"));
  if (facts["format"].as<int>() != 1) throw std::runtime_error(path + " was exported by a newer torchsmith");
  auto entries = [&](const std::string& kind) {
    std::vector<Entry> found;
    for (const auto& item : facts[(kind + "s").c_str()].items) {
      std::vector<int64_t> shape;
      std::vector<std::string> dynamic;
      for (const auto& size : item["shape"].items) shape.push_back(size.as<int64_t>());
      for (const auto& name : item["dynamic"].items) dynamic.push_back(name.text);
      dynamic.resize(shape.size());
      auto data = archive.read(kind + std::to_string(found.size()));
      auto tensor = filled(shape, type_named(item["dtype"].text), data.data(), data.size());
      found.push_back({item["name"].text, item["device"].text, tensor, dynamic, item["tolerance"].as<double>()});
    }
    return found;
  };
  compared_ = facts["compared"].text;
  inputs_ = entries("input");
  outputs_ = entries("output");
  for (const auto& item : facts["dimensions"].items) {
    int64_t max = item["max"].text == "null" ? INT64_MAX : item["max"].as<int64_t>();
    dimensions_.push_back({item["name"].text, item["min"].as<int64_t>(), max});
  }
}

Tensors Example::inputs() const {
  Tensors copies;
  for (const auto& entry : inputs_) {
    const auto& kept = entry.tensor;
    auto copy = filled(kept.sizes(), kept.scalar_type(), kept.data_ptr(), kept.nbytes());
    copies.push_back(entry.device == "cpu" ? copy : copy.to(at::Device(entry.device)));
  }
  return copies;
}

void Example::check(const Tensors& inputs) const {
  if (inputs_.empty()) return;
  if (inputs.size() != inputs_.size())
    throw InputError(c10::str("the model takes ", inputs_.size(), " inputs, and got ", inputs.size()));
  std::vector<int64_t> sizes(dimensions_.size(), -1);
  for (size_t index = 0; index < inputs.size(); ++index) {
    const auto& given = inputs[index];
    const auto& entry = inputs_[index];
    auto refuse = [&](const std::string& why) {
      throw InputError(c10::str("the input ", entry.name, " is ", described(given), ", and the model takes ",
                                described(entry.tensor, entry.dynamic), why));
    };
    if (!given.defined() || given.scalar_type() != entry.tensor.scalar_type() || given.dim() != entry.tensor.dim())
      refuse("");
    if (given.is_cpu() != (entry.device == "cpu")) refuse(" on " + entry.device);
    for (size_t dim = 0; dim < entry.dynamic.size(); ++dim) {
      int64_t size = given.sizes()[dim];
      if (entry.dynamic[dim].empty() && size != entry.tensor.sizes()[dim]) refuse("");
      for (size_t which = 0; which < dimensions_.size(); ++which) {
        const auto& range = dimensions_[which];
        if (range.name != entry.dynamic[dim]) continue;
        if (size < range.min) refuse(c10::str(", where ", range.name, " is at least ", range.min));
        if (size > range.max) refuse(c10::str(", where ", range.name, " is at most ", range.max));
        if (sizes[which] >= 0 && sizes[which] != size)
          refuse(c10::str(", where ", range.name, " is already ", sizes[which]));
        sizes[which] = size;
      }
    }
  }
}

std::vector<Difference> Example::compare(const Tensors& outputs, double tolerance) const {
  if (outputs.size() != outputs_.size())
    throw std::runtime_error(c10::str("the model has ", outputs.size(), " outputs, and Python had ", outputs_.size()));
  std::vector<Difference> differences;
  for (const auto& entry : outputs_) {
    const auto& output = outputs[differences.size()];
    differences.push_back(difference(entry.name, output, entry.tensor, tolerance < 0 ? entry.tolerance : tolerance));
  }
  return differences;
}

Model::Model(const std::string& path)
    : example(path), run_(stored::Archive(path).has_compiled_code ? load_package(path) : load_torchscript(path)) {}

Tensors Model::operator()(const Tensors& inputs) const {
  example.check(inputs);
  c10::InferenceMode inference;
  return run_(inputs);
}

bool Model::matches_python(std::ostream& out) const {
  if (example.compared() == "none") {
    out << "There is nothing to compare: the model is random, or `torchsmith model export` did not write it.\n";
    return false;
  }
  // TorchScript optimises a model on its second and third call.
  std::vector<Difference> worst;
  for (int calls = example.compared() == "every" ? 3 : 1; calls--;) {
    auto differences = example.compare((*this)(example.inputs()));
    worst.resize(differences.size(), {"", -1, 0, ""});
    for (size_t index = 0; index < worst.size(); ++index)
      if (differences[index].largest > worst[index].largest) worst[index] = differences[index];
  }
  bool matches = true;
  for (const auto& one : worst) {
    matches = matches && one.is_within_tolerance();
    if (one.mismatch.empty())
      out << one.name << " differs from Python by at most " << one.largest << ", which is "
          << (one.is_within_tolerance() ? "within" : "past") << " the tolerance of " << one.tolerance << "\n";
    else
      out << one.name << " " << one.mismatch << "\n";
  }
  return matches;
}
