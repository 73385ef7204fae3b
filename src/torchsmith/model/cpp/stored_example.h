// Reads what `torchsmith model export` stores in a model's zip file: a JSON text, and the bytes of each tensor.
#pragma once

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace stored {

// libtorch's own reader refuses the packages of torch 2.6, whose members lie in no common folder.
class Archive {
 public:
  explicit Archive(const std::string& path) : path_(path), file_(path, std::ios::binary | std::ios::ate) {
    if (!file_) throw std::runtime_error("cannot open " + path);
    size_ = static_cast<uint64_t>(file_.tellg());
    uint64_t tail_size = std::min<uint64_t>(size_, 1 << 17);
    std::string tail = bytes(size_ - tail_size, tail_size);
    size_t end = tail.rfind("PK\5\6");
    if (end == std::string::npos) damaged();
    bool is_zip64 = end >= 20 && tail.compare(end - 20, 4, "PK\6\7") == 0;
    std::string record = is_zip64 ? bytes(number(tail, end - 12, 8), 56) : tail.substr(end);
    std::string list = is_zip64 ? bytes(number(record, 48, 8), number(record, 40, 8))
                                : bytes(number(record, 16, 4), number(record, 12, 4));
    for (size_t at = 0; at < list.size();) {
      size_t name_size = number(list, at + 28, 2), extra_size = number(list, at + 30, 2);
      Member member{number(list, at + 10, 2) != 0, number(list, at + 24, 4), number(list, at + 42, 4)};
      // A number that does not fit stands in the zip64 field, which writers put first.
      size_t wide = at + 46 + name_size + 4;
      if (member.size == UINT32_MAX) member.size = number(list, wide, 8), wide += 8;
      if (number(list, at + 20, 4) == UINT32_MAX) wide += 8;
      if (member.header == UINT32_MAX) member.header = number(list, wide, 8);
      std::string name = "/" + list.substr(at + 46, name_size);
      has_compiled_code |= name.find("/data/aotinductor/") != std::string::npos;
      size_t slash = name.rfind('/');
      if (slash >= 11 && name.compare(slash - 11, 11, "/torchsmith") == 0) members_[name.substr(slash + 1)] = member;
      at += 46 + name_size + extra_size + number(list, at + 32, 2);
    }
  }

  bool has_compiled_code = false;

  bool has(const std::string& name) const { return members_.count(name) != 0; }

  std::string read(const std::string& name) {
    if (!has(name)) damaged();
    const Member& member = members_[name];
    if (member.is_compressed) throw std::runtime_error(path_ + " was zipped again. Use the file as it was exported");
    std::string header = bytes(member.header, 30);
    return bytes(member.header + 30 + number(header, 26, 2) + number(header, 28, 2), member.size);
  }

 private:
  struct Member {
    bool is_compressed;
    uint64_t size, header;
  };

  [[noreturn]] void damaged() const { throw std::runtime_error(path_ + " is damaged, or is no exported model"); }

  std::string bytes(uint64_t at, uint64_t count) {
    if (at > size_ || count > size_ - at) damaged();
    std::string data(static_cast<size_t>(count), '\0');
    if (!file_.seekg(static_cast<std::streamoff>(at)).read(&data[0], static_cast<std::streamsize>(count))) damaged();
    return data;
  }

  uint64_t number(const std::string& data, size_t at, size_t width) const {
    if (at + width > data.size()) damaged();
    uint64_t value = 0;
    while (width--) value = value << 8 | static_cast<unsigned char>(data[at + width]);
    return value;
  }

  std::string path_;
  std::ifstream file_;
  uint64_t size_ = 0;
  std::map<std::string, Member> members_;
};

// As much of JSON as the stored text uses. A number, true, false and null keep their spelling in `text`.
struct Json {
  std::string text;
  std::vector<std::string> keys;
  std::vector<Json> items;

  const Json& operator[](const char* key) const {
    size_t index = std::find(keys.begin(), keys.end(), key) - keys.begin();
    if (index == keys.size()) throw std::runtime_error(std::string("the stored example has no ") + key);
    return items[index];
  }

  template <class Number>
  Number as() const {
    std::istringstream stream(text);
    stream.imbue(std::locale::classic());
    Number value;
    if (!(stream >> value)) throw std::runtime_error("the stored example has " + text + " in place of a number");
    return value;
  }

  static Json parse(const std::string& source) {
    size_t at = 0;
    return parse(source, at, 0);
  }

 private:
  static char next(const std::string& source, size_t& at) {
    at = source.find_first_not_of(" \t\r\n,:", at);
    if (at == std::string::npos) throw std::runtime_error("the stored example is damaged");
    return source[at];
  }

  static Json parse(const std::string& source, size_t& at, int depth) {
    Json value;
    char first = next(source, at);
    if (depth > 16 || first == '}' || first == ']') throw std::runtime_error("the stored example is damaged");
    if (first == '{' || first == '[') {
      for (++at; next(source, at) != (first == '{' ? '}' : ']');) {
        if (first == '{') value.keys.push_back(parse(source, at, depth + 1).text);
        value.items.push_back(parse(source, at, depth + 1));
      }
      ++at;
    } else if (first == '"') {
      for (++at; source.at(at) != '"'; ++at) value.text += source.at(source[at] == '\\' ? ++at : at);
      ++at;
    } else {
      size_t start = at;
      at = source.find_first_of(" \t\r\n,]}", at);
      value.text = source.substr(start, at - start);
    }
    return value;
  }
};

}  // namespace stored
