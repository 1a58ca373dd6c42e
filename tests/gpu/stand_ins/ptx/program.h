// A kernel's PTX as instructions over numbered registers.
#pragma once
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

using Bits = uint64_t;
struct Fault { std::string what; };

// Each is spelled as in PTX, but with a capital.
#define OPERATIONS(X) \
  X(Abs) X(Add) X(And) X(Atom) X(Bar) X(Bfe) X(Bfi) X(Bra) X(Clz) X(Copysign) X(Cos) X(Cp) X(Cvt) X(Cvta) X(Div) \
  X(Ex2) X(Fence) X(Fma) X(Ld) X(Ldmatrix) X(Lg2) X(Mad) X(Max) X(Min) X(Mma) X(Mov) X(Mul) X(Neg) X(Not) X(Or) \
  X(Popc) X(Prmt) X(Rcp) X(Redux) X(Rem) X(Ret) X(Rsqrt) X(Selp) X(Setp) X(Shf) X(Shfl) X(Shl) X(Shr) X(Sin) \
  X(Sqrt) X(St) X(Stmatrix) X(Sub) X(Tanh) X(Wgmma) X(Xor)
#define AS_ENUMERATOR(name) name,
#define AS_TEXT(name) #name,
enum Operation { OPERATIONS(AS_ENUMERATOR) Unknown };
const char *const OPERATION_NAMES[] = {OPERATIONS(AS_TEXT)};

struct Type {
  enum Kind { Unsigned, Signed, Float, Brain, E4m3 } kind = Unsigned;
  int bits = 0;   // of one number
  int count = 1;  // of the numbers in a register
  bool is_float() const { return kind >= Float; }
};

struct Operand {
  std::vector<int> registers;  // several within braces. A literal is a register that holds it.
  int64_t offset = 0;          // of an address
  bool is_negated = false;
};

struct Instruction {
  std::string text, suffixes;
  Operation operation = Unknown;
  std::vector<Type> types;
  std::vector<Operand> operands;
  int guard = -1, target = -1;
  bool is_guard_negated = false;

  bool has(const char *suffix) const {
    size_t length = strlen(suffix);
    for (const char *at = suffixes.c_str(); (at = strstr(at + 1, suffix));)
      if (at[-1] == '.' && at[length] == '.') return true;
    return false;
  }
};

struct Program {
  std::vector<Instruction> code;
  std::map<std::string, int> registers;  // also parameters and special registers, by name
  std::vector<std::pair<int, Bits>> literals;
  std::vector<std::pair<int, int>> parameters;  // the register and the bytes of each

  Program(const char *image, const std::string &name) {
    const char *start = strstr(image, (".entry " + name + "(").c_str()), *body = strchr(start, '{');
    std::string header(strchr(start, '(') + 1, strchr(start, ')'));
    for (const std::string &it : split(header, ','))
      parameters.push_back({number_of(it.substr(it.rfind(' ') + 1)), it.find("64 ") < it.size() ? 8 : 4});
    for (const char *symbol : {"global_smem", "__dynamic_shared_memory__"}) literals.push_back({number_of(symbol), 0});
    read_body(body);
  }

  int number_of(const std::string &name) {
    auto [entry, is_new] = registers.insert({name, registers.size()});
    if (is_new && (isdigit(name[0]) || name[0] == '-')) {
      bool is_hex_float = name[0] == '0' && (name[1] == 'f' || name[1] == 'd');
      literals.push_back({entry->second, strtoull(name.c_str() + 2 * is_hex_float, nullptr, is_hex_float ? 16 : 0)});
    }
    return entry->second;
  }

 private:
  static std::string trimmed(const std::string &text) {
    size_t first = text.find_first_not_of(" \t\n");
    return first > text.size() ? "" : text.substr(first, text.find_last_not_of(" \t\n") + 1 - first);
  }

  // At the separators that are not within braces.
  static std::vector<std::string> split(const std::string &text, char separator) {
    std::vector<std::string> parts(1);
    int depth = 0;
    for (char letter : text) {
      depth += (letter == '{') - (letter == '}');
      if (letter == separator && !depth) parts.emplace_back();
      else parts.back() += letter;
    }
    for (std::string &part : parts) part = trimmed(part);
    if (parts.back().empty()) parts.pop_back();
    return parts;
  }

  void read_body(const char *at) {
    std::map<std::string, int> labels;
    std::string statement;
    for (int depth = 0; *at; at++) {
      if (at[0] == '/' && at[1] == '/') {
        at = strchr(at, '\n');
      } else if (statement.empty() && strchr(" \t\n{}", *at)) {  // between statements, braces are scopes
        depth += (*at == '{') - (*at == '}');
        if (!depth) break;
      } else if (*at == ':' && statement[0] == '$') {
        labels[statement] = code.size();
        statement.clear();
      } else if (*at == ';') {
        if (statement[0] != '.') code.push_back(instruction_of(statement));
        statement.clear();
      } else {
        statement += isspace(*at) ? ' ' : *at;
      }
    }
    for (Instruction &it : code)
      if (it.operation == Bra) it.target = labels.at(it.text.substr(it.text.find('$')));
  }

  Instruction instruction_of(std::string text) {
    Instruction made;
    made.text = trimmed(text);
    if (text[0] == '@') {
      made.is_guard_negated = text[1] == '!';
      size_t first = 1 + made.is_guard_negated, end = text.find(' ');
      made.guard = number_of(text.substr(first, end - first));
      text = trimmed(text.substr(end));
    }
    std::string opcode = text.substr(0, text.find(' '));
    std::vector<std::string> words = split(opcode, '.');
    made.suffixes = opcode.substr(words[0].size()) + ".";
    for (int number = 0; number < Unknown; number++)
      if (!strcasecmp(words[0].c_str(), OPERATION_NAMES[number])) made.operation = Operation(number);
    for (const std::string &word : words)
      if (Type type = type_of(word); type.bits) made.types.push_back(type);
    for (const std::string &it : split(text.substr(opcode.size()), ',')) made.operands.push_back(operand_of(it));
    return made;
  }

  static Type type_of(const std::string &word) {
    int count = word.size() > 2 && word.substr(word.size() - 2) == "x2" ? 2 : 1;
    if (word == "pred") return {Type::Unsigned, 1};
    if (word.substr(0, 4) == "bf16") return {Type::Brain, 16, count};
    if (word == "e4m3x2") return {Type::E4m3, 8, 2};
    if (!strchr("busf", word[0]) || !isdigit(word[1])) return {};
    return {word[0] == 'f' ? Type::Float : word[0] == 's' ? Type::Signed : Type::Unsigned, atoi(&word[1]), count};
  }

  Operand operand_of(const std::string &text) {
    Operand made;
    made.is_negated = text[0] == '!';
    bool is_bracketed = text[0] == '{' || text[0] == '[';
    std::string inside = is_bracketed ? text.substr(1, text.size() - 2) : text.substr(made.is_negated);
    if (size_t plus = inside.find('+'); plus < inside.size()) {
      made.offset = strtoll(&inside[plus + 1], nullptr, 0);
      inside.resize(plus);
    }
    for (const std::string &name : split(inside, inside.find('|') < inside.size() ? '|' : ','))
      made.registers.push_back(number_of(name));
    return made;
  }
};
