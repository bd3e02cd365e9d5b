// libmanyrank_nodes is preloaded into every process of a submitted job, which then seems to run on
// its simulated node. The nodes' names never reach a name server.
//
// It reads the variables that cluster/labels.py describes, and needs nothing but the C library.

#undef _FORTIFY_SOURCE  // which would define open() itself

#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <netdb.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

namespace {

#define MANYRANK_REAL(name) reinterpret_cast<decltype(&::name)>(dlsym(RTLD_NEXT, #name))

constexpr in_addr_t kFirstAddress = 0x7F4D0001;  // 127.77.0.1

struct Node {
  std::array<char, NI_MAXHOST> name;
  std::array<char, INET_ADDRSTRLEN> address;
};

// A name may have a domain, or what a site adds for its fast network, as in node1-ib.
bool is_name_of(std::string_view label, std::string_view name) {
  const std::size_t common = std::min(label.size(), name.size());
  if (common == 0 || strncasecmp(label.data(), name.data(), common) != 0) return false;
  if (label.size() == name.size()) return true;
  if (label.size() > name.size()) return label[common] == '.' && std::isdigit(label[0]) == 0;
  return std::isdigit(label.back()) != 0 && std::isdigit(name[common]) == 0;
}

// The first node for which `matches(label, address)` holds. It lasts until the thread's next call.
template <typename Matches>
Node* find_node(const Matches& matches) {
  thread_local Node node;
  const char* const all = std::getenv("MANYRANK_HOSTS");
  if (all == nullptr) return nullptr;
  in_addr_t address = std::strchr(all, ',') != nullptr ? kFirstAddress : INADDR_LOOPBACK;
  for (const char *label = all, *first_label = all;; ++label) {
    const std::size_t length = std::strcspn(label, ",=");
    if (matches(std::string_view(label, length), address)) {
      (void)std::snprintf(node.name.data(), node.name.size(), "%.*s",
                          static_cast<int>(std::strcspn(first_label, ",=")), first_label);
      const in_addr in_order{htonl(address)};
      inet_ntop(AF_INET, &in_order, node.address.data(), node.address.size());
      return &node;
    }
    label += length;
    if (*label == '\0') return nullptr;
    if (*label == ',') {
      ++address;
      first_label = label + 1;
    }
  }
}

Node* node_named(const char* name) {
  if (name == nullptr) return nullptr;
  if (Node *const exact =
          find_node([&](std::string_view label, in_addr_t) { return label == name; }))
    return exact;
  return find_node([&](std::string_view label, in_addr_t) { return is_name_of(label, name); });
}

Node* node_at(const void* address, int family) {
  if (family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(static_cast<const in6_addr*>(address))) {
    address = &static_cast<const in6_addr*>(address)->s6_addr[12];
  } else if (family != AF_INET) {
    return nullptr;
  }
  const in_addr_t wanted = ntohl(static_cast<const in_addr*>(address)->s_addr);
  return find_node([&](std::string_view, in_addr_t own) { return own == wanted; });
}

const char* address_or(const Node* node, const char* name) {
  return node != nullptr ? node->address.data() : name;
}

hostent* with_name_of(Node* node, hostent* entry) {
  if (node != nullptr && entry != nullptr) entry->h_name = node->name.data();
  return entry;
}

// These define a cluster's `module` command, or would replace the user's PATH.
bool is_site_setup(const char* path) {
  constexpr std::array kModuleFiles{"/*/profile.d/*[Mm]odule*sh", "/*/profile.d/*[Ll]mod*sh",
                                    "/*/[Mm]odule*/init/*sh", "/*/[Ll]mod*/init/*sh",
                                    "/*/[Ll]mod*/init/profile"};
  const auto matches = [&](const char* pattern) { return fnmatch(pattern, path, 0) == 0; };
  if (std::strstr(path, "/profile") == nullptr && std::strstr(path, "/init/") == nullptr)
    return false;
  return std::strcmp(path, "/etc/profile") == 0 || std::ranges::any_of(kModuleFiles, matches);
}

int open_file(const char* path, int flags, va_list rest) {
  const bool has_mode = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  if (has_mode || (flags & O_ACCMODE) != O_RDONLY)
    return openat(AT_FDCWD, path, flags, has_mode ? va_arg(rest, mode_t) : 0);
  const char* const own = std::getenv("MANYRANK_HOST");
  const std::string_view name = path;
  if (own == nullptr || (name != "/etc/hostname" && name != "/proc/sys/kernel/hostname"))
    return openat(AT_FDCWD, is_site_setup(path) ? "/dev/null" : path, flags);
  const int file = memfd_create("hostname", (flags & O_CLOEXEC) != 0 ? MFD_CLOEXEC : 0);
  dprintf(file, "%s\n", own);
  lseek(file, 0, SEEK_SET);
  return file;
}

}  // namespace

// NOLINTBEGIN(modernize-avoid-variadic-functions): the C library fixes these signatures
extern "C" {

int uname(utsname* system) noexcept {
  const int status = MANYRANK_REAL(uname)(system);
  if (const char* const own = std::getenv("MANYRANK_HOST"); own != nullptr && status == 0)
    (void)std::snprintf(system->nodename, sizeof system->nodename, "%s", own);
  return status;
}

int gethostname(char* name, size_t size) noexcept {
  const char* const own = std::getenv("MANYRANK_HOST");
  if (own == nullptr) return MANYRANK_REAL(gethostname)(name, size);
  (void)std::snprintf(name, size, "%s", own);
  return 0;
}

int getaddrinfo(const char* name, const char* service, const addrinfo* hints, addrinfo** found) {
  const Node* const node = node_named(name);
  if (node == nullptr) return MANYRANK_REAL(getaddrinfo)(name, service, hints, found);
  // With AI_ADDRCONFIG, a machine that is on no network would have no address for the node.
  addrinfo own = hints != nullptr ? *hints : addrinfo{};
  own.ai_flags &= ~AI_ADDRCONFIG;
  const int status = MANYRANK_REAL(getaddrinfo)(node->address.data(), service, &own, found);
  if (status == 0 && (*found)->ai_canonname != nullptr) {
    std::free((*found)->ai_canonname);
    (*found)->ai_canonname = strdup(node->name.data());
  }
  return status;
}

int getnameinfo(const sockaddr* address, socklen_t size, char* host, socklen_t host_size,
                char* service, socklen_t service_size, int flags) {
  const void* bytes = &reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
  if (address->sa_family == AF_INET6)
    bytes = &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
  const bool wants_name = host != nullptr && (flags & NI_NUMERICHOST) == 0;
  const Node* const node = wants_name ? node_at(bytes, address->sa_family) : nullptr;
  if (node != nullptr) flags = (flags & ~NI_NAMEREQD) | NI_NUMERICHOST;
  const int status =
      MANYRANK_REAL(getnameinfo)(address, size, host, host_size, service, service_size, flags);
  if (node != nullptr) (void)std::snprintf(host, host_size, "%s", node->name.data());
  return status;
}

hostent* gethostbyname2(const char* name, int family) {
  Node* const node = node_named(name);
  return with_name_of(node, MANYRANK_REAL(gethostbyname2)(address_or(node, name), family));
}

hostent* gethostbyname(const char* name) { return gethostbyname2(name, AF_INET); }

hostent* gethostbyaddr(const void* address, socklen_t size, int family) {
  Node* const node = node_at(address, family);
  if (node == nullptr) return MANYRANK_REAL(gethostbyaddr)(address, size, family);
  return with_name_of(node, MANYRANK_REAL(gethostbyname)(node->address.data()));
}

int gethostbyname_r(const char* name, hostent* entry, char* buffer, size_t size, hostent** found,
                    int* error) {
  Node* const node = node_named(name);
  const int status =
      MANYRANK_REAL(gethostbyname_r)(address_or(node, name), entry, buffer, size, found, error);
  with_name_of(node, *found);
  return status;
}

int gethostbyaddr_r(const void* address, socklen_t length, int family, hostent* entry, char* buffer,
                    size_t size, hostent** found, int* error) {
  const Node* const node = node_at(address, family);
  if (node == nullptr) {
    return MANYRANK_REAL(gethostbyaddr_r)(address, length, family, entry, buffer, size, found,
                                          error);
  }
  return gethostbyname_r(Node(*node).name.data(), entry, buffer, size, found, error);
}

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int file = open_file(path, flags, rest);
  va_end(rest);
  return file;
}

[[gnu::alias("open")]] int open64(const char* path, int flags, ...);
}
// NOLINTEND(modernize-avoid-variadic-functions)
