// For a torch that was imported first: points its libraries' imported CUDA functions at the stub's.
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>

namespace {

struct Stub {
  void *handle;
  const char *folder;
};

void rebind(const dl_phdr_info *library, const Stub &stub, const ElfW(Rela) *entries, size_t bytes,
            const ElfW(Sym) *symbols, const char *names) {
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  for (auto entry = entries; entries && entry < entries + bytes / sizeof *entry; entry++) {
    const auto &symbol = symbols[ELF64_R_SYM(entry->r_info)];
    const char *name = names + symbol.st_name;
    bool vendors = !strncmp(name, "cu", 2) || !strncmp(name, "__cu", 4) || !strncmp(name, "nccl", 4);
    void *replacement = vendors && symbol.st_shndx == SHN_UNDEF ? dlsym(stub.handle, name) : nullptr;
    if (!replacement) continue;
    uintptr_t slot = library->dlpi_addr + entry->r_offset;
    if (mprotect(reinterpret_cast<void *>(slot & -page), page, PROT_READ | PROT_WRITE) == 0)
      *reinterpret_cast<void **>(slot) = replacement;
  }
}

int visit(dl_phdr_info *library, size_t, void *data) {
  const Stub &stub = *static_cast<Stub *>(data);
  if (!strstr(library->dlpi_name, stub.folder)) return 0;
  uintptr_t values[DT_NUM] = {};
  for (auto header = library->dlpi_phdr; header < library->dlpi_phdr + library->dlpi_phnum; header++)
    if (header->p_type == PT_DYNAMIC)
      for (auto entry = reinterpret_cast<ElfW(Dyn) *>(library->dlpi_addr + header->p_vaddr); entry->d_tag; entry++)
        if (entry->d_tag < DT_NUM) values[entry->d_tag] = entry->d_un.d_val;
  // glibc has already turned these offsets into addresses.
  auto symbols = reinterpret_cast<const ElfW(Sym) *>(values[DT_SYMTAB]);
  auto names = reinterpret_cast<const char *>(values[DT_STRTAB]);
  rebind(library, stub, reinterpret_cast<const ElfW(Rela) *>(values[DT_JMPREL]), values[DT_PLTRELSZ], symbols, names);
  rebind(library, stub, reinterpret_cast<const ElfW(Rela) *>(values[DT_RELA]), values[DT_RELASZ], symbols, names);
  return 0;
}

}  // namespace

// `handle` is this library's own, and `folder` is a part of the path of each library to change.
extern "C" __attribute__((visibility("default"))) void accel_rebind(void *handle, const char *folder) {
  Stub stub = {handle, folder};
  dl_iterate_phdr(visit, &stub);
}
