// Keeps look-ups of this machine's own addresses away from name servers.

#include <dlfcn.h>
#include <link.h>
#include <netdb.h>
#include <netinet/in.h>
#include <nss.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <string_view>

#include "manyrank/sim/os.h"

namespace manyrank::sim::os {
namespace {

// /etc/hosts lists 127.0.0.1 and ::1, but not ::ffff:127.0.0.1 or a simulated node's address.
bool is_loopback(const sockaddr* address) {
  if (address->sa_family == AF_INET) {
    const in_addr& bytes = reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
    return ntohl(bytes.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }
  if (address->sa_family != AF_INET6) return false;
  const in6_addr& bytes = reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
  return IN6_IS_ADDR_V4MAPPED(&bytes) && bytes.s6_addr[12] == IN_LOOPBACKNET;
}

int get_name_info(const sockaddr* address, socklen_t size, char* host, socklen_t host_size,
                  char* service, socklen_t service_size, int flags) {
  if (is_loopback(address)) flags |= NI_NUMERICHOST;
  return getnameinfo(address, size, host, host_size, service, service_size, flags);
}

// Points the library's slots for an imported function at another one.
// NOLINTBEGIN(performance-no-int-to-ptr): the loader keeps addresses as integers
void rebind(const link_map& library, std::string_view function, void* replacement) {
  std::map<Elf64_Sxword, Elf64_Addr> table;
  for (const Elf64_Dyn* entry = library.l_ld; entry->d_tag != DT_NULL; ++entry) {
    table[entry->d_tag] = entry->d_un.d_ptr;
  }
  const auto* const symbols = reinterpret_cast<const Elf64_Sym*>(table[DT_SYMTAB]);
  const auto* const names = reinterpret_cast<const char*>(table[DT_STRTAB]);
  const auto page = static_cast<Elf64_Addr>(sysconf(_SC_PAGESIZE));
  const auto rebind_among = [&](Elf64_Addr first, std::size_t bytes, std::size_t skipped) {
    const std::span all(reinterpret_cast<const Elf64_Rela*>(first), bytes / sizeof(Elf64_Rela));
    for (const Elf64_Rela& relocation : all.subspan(skipped)) {
      const Elf64_Sym& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
      if (symbol.st_shndx != SHN_UNDEF || function != names + symbol.st_name) continue;
      const Elf64_Addr slot = library.l_addr + relocation.r_offset;
      if (mprotect(reinterpret_cast<void*>(slot / page * page), page, PROT_READ | PROT_WRITE) == 0)
        *reinterpret_cast<void**>(slot) = replacement;
    }
  };
  rebind_among(table[DT_JMPREL], table[DT_PLTRELSZ], 0);
  rebind_among(table[DT_RELA], table[DT_RELASZ], table[DT_RELACOUNT]);
}
// NOLINTEND(performance-no-int-to-ptr)

}  // namespace

void keep_loopback_numeric(const std::string& library) {
  void* const handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) throw std::system_error(ENOENT, std::generic_category(), library);
  link_map* loaded = nullptr;
  dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&loaded));
  rebind(*loaded, "getnameinfo", reinterpret_cast<void*>(&get_name_info));
  dlclose(handle);
}

void resolve_names_locally(bool on) {
  std::string services = on ? "files" : "files dns";
  std::ifstream configuration("/etc/nsswitch.conf");
  for (std::string line; !on && std::getline(configuration, line);) {
    if (line.starts_with("hosts:")) services = line.substr(6, line.find('#') - 6);
  }
  __nss_configure_lookup("hosts", services.c_str());
}

}  // namespace manyrank::sim::os
