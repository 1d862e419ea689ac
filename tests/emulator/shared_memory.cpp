// Finds the __shared__ variables in this library's own table of symbols, by the tag in their names.
#include "shared_memory.h"

#include <dlfcn.h>
#include <elf.h>

#include <cstring>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <utility>
#include <vector>

namespace emulator {
namespace {

std::vector<std::pair<char*, size_t>> find_shared_variables() {
  Dl_info library;
  dladdr(reinterpret_cast<void*>(poison_shared_variables), &library);
  std::ostringstream bytes;
  if (!(bytes << std::ifstream(library.dli_fname).rdbuf()))
    throw std::runtime_error("the emulator cannot read its file");
  const std::string file = bytes.str();
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(file.data());
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(&file[header.e_shoff]);
  std::vector<std::pair<char*, size_t>> variables;
  for (const Elf64_Shdr* section = sections; section < sections + header.e_shnum; ++section) {
    if (section->sh_type != SHT_SYMTAB) continue;
    const auto* symbols = reinterpret_cast<const Elf64_Sym*>(&file[section->sh_offset]);
    for (const Elf64_Sym* symbol = symbols; symbol < symbols + section->sh_size / sizeof(Elf64_Sym); ++symbol) {
      const char* name = &file[sections[section->sh_link].sh_offset + symbol->st_name];
      // _ZZ starts the name of a function's static variable.
      if (std::strncmp(name, "_ZZ", 3) == 0 && std::strstr(name, "block_shared")) {
        variables.emplace_back(static_cast<char*>(library.dli_fbase) + symbol->st_value, symbol->st_size);
      }
    }
  }
  return variables;
}

}  // namespace

void poison_shared_variables() {
  static const auto variables = find_shared_variables();
  for (const auto& [start, bytes] : variables) std::memset(start, 0xff, bytes);
}

}  // namespace emulator
