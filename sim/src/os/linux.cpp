#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <link.h>
#include <poll.h>
#include <pthread.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <random>
#include <set>
#include <system_error>

#include "manyrank/sim/os.h"

namespace manyrank::sim::os {
namespace {

template <typename T>
T checked(T result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return result;
}

// The descriptors that Fd objects own. A forked child gets /dev/null in their place, so that its
// copies of those objects close nothing that matters.
class OwnedFds {
 public:
  static OwnedFds& get() {
    static auto* const instance = new OwnedFds;  // outlives all other statics
    return *instance;
  }
  void add(int fd) {
    const std::lock_guard lock(mutex_);
    fds_.insert(fd);
  }
  void close(int fd) {
    const std::lock_guard lock(mutex_);
    fds_.erase(fd);
    ::close(fd);
  }

 private:
  OwnedFds() {
    pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                   [] {
                     const int null = open("/dev/null", O_RDWR | O_CLOEXEC);
                     for (const int fd : get().fds_) dup3(null, fd, O_CLOEXEC);
                     ::close(null);
                     get().mutex_.unlock();
                   });
  }

  std::mutex mutex_;
  std::set<int> fds_;
};

// An address in the abstract namespace.
struct SocketAddress {
  sockaddr_un value{.sun_family = AF_UNIX};
  socklen_t size;

  explicit SocketAddress(const std::string& name)
      : size(offsetof(sockaddr_un, sun_path) + 1 +
             name.copy(&value.sun_path[1], sizeof(value.sun_path) - 1)) {}
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&value); }
};

Fd new_socket(int flags = 0) {
  return Fd(checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0), "socket"));
}

// Abstract sockets have no permissions, so each end checks the other.
bool is_same_user(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

struct Envelope {
  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &part, .msg_iovlen = 1};

  Envelope(const std::byte* data, std::size_t size, bool with_fd)
      : part{const_cast<std::byte*>(data), size} {
    if (!with_fd) return;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
};

}  // namespace

Fd::Fd(int fd) : fd_(fd) { OwnedFds::get().add(fd); }

Fd::~Fd() {
  if (fd_ >= 0) OwnedFds::get().close(fd_);
}

Mapping::Mapping(const Fd& file, std::size_t size) : shared_(file) {
  const int flags = MAP_NORESERVE | (shared_ ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS);
  void* const start = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file.get(), 0);
  if (start == MAP_FAILED) checked(-1, "mapping device memory");
  madvise(start, size, MADV_DONTDUMP);  // a core dump would touch every page
  bytes_ = {static_cast<std::byte*>(start), size};
}

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

Mapping Mapping::up_to(const Fd& file, std::size_t size) {
  constexpr std::size_t kSmallest = std::size_t{64} << 20U;
  for (;; size /= 2) {
    try {
      return {file, size};
    } catch (const std::system_error&) {
      if (size <= kSmallest) throw;
    }
  }
}

void Mapping::discard(std::size_t offset, std::size_t size) const {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t begin = (offset + page - 1) / page * page;
  const std::size_t end = (offset + size) / page * page;
  if (begin < end) madvise(data() + begin, end - begin, shared_ ? MADV_REMOVE : MADV_DONTNEED);
}

void zero_without_touching(std::span<std::byte> bytes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t head =
      std::min(-reinterpret_cast<std::uintptr_t>(bytes.data()) % page, bytes.size());
  const std::size_t whole = (bytes.size() - head) / page * page;
  std::ranges::fill(bytes.first(head), std::byte{});
  std::ranges::fill(bytes.subspan(head + whole), std::byte{});
  checked(madvise(bytes.data() + head, whole, MADV_DONTNEED), "giving pages back");
}

Fd shared_memory(std::size_t size) {
  Fd file(checked(memfd_create("manyrank", MFD_CLOEXEC), "creating shared memory"));
  checked(ftruncate(file.get(), static_cast<off_t>(size)), "sizing shared memory");
  return file;
}

std::pair<Fd, std::string> listen_local() {
  std::string name = fmt::format("manyrank-{}-{:08x}", getpid(), std::random_device()());
  const SocketAddress address(name);
  Fd listener = new_socket(SOCK_NONBLOCK);
  checked(bind(listener.get(), address.get(), address.size), "bind");
  checked(listen(listener.get(), SOMAXCONN), "listen");
  return {std::move(listener), std::move(name)};
}

Fd accept_local(const Fd& listener) {
  const int fd = accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC);
  if (fd < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)) return {};
  Fd socket(checked(fd, "accepting a rank"));
  return is_same_user(socket) ? std::move(socket) : Fd();
}

Fd connect_local(const std::string& address) {
  const SocketAddress target(address);
  Fd socket = new_socket();
  while (connect(socket.get(), target.get(), target.size) < 0) {
    if (errno != EINTR) return {};
  }
  return is_same_user(socket) ? std::move(socket) : Fd();
}

std::pair<Fd, Fd> socket_pair() {
  std::array<int, 2> fds{};
  checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds.data()), "socketpair");
  return {Fd(fds[0]), Fd(fds[1])};
}

bool send(const Fd& socket, std::span<const std::byte> bytes, const Fd& attachment) {
  for (bool attach(attachment); !bytes.empty();) {
    Envelope envelope(bytes.data(), bytes.size(), attach);
    if (cmsghdr* const control = CMSG_FIRSTHDR(&envelope.header)) {
      control->cmsg_level = SOL_SOCKET;
      control->cmsg_type = SCM_RIGHTS;
      control->cmsg_len = CMSG_LEN(sizeof(int));
      const int fd = attachment.get();
      std::memcpy(CMSG_DATA(control), &fd, sizeof(fd));
    }
    const ssize_t sent = sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return false;
    bytes = bytes.subspan(sent);
    attach = false;
  }
  return true;
}

bool receive(const Fd& socket, std::vector<std::byte>& bytes, Fd& attachment) {
  std::array<std::byte, 16384> chunk;
  for (;;) {
    Envelope envelope(chunk.data(), chunk.size(), true);
    const ssize_t got = recvmsg(socket.get(), &envelope.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return got < 0 && errno == EAGAIN;
    if (const cmsghdr* const control = CMSG_FIRSTHDR(&envelope.header)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(control), sizeof(fd));
      attachment = Fd(fd);
    }
    bytes.insert(bytes.end(), chunk.begin(), chunk.begin() + got);
  }
}

std::vector<std::size_t> wait_readable(std::span<const int> fds, int milliseconds) {
  std::vector<pollfd> watched;
  for (const int fd : fds) watched.push_back({.fd = fd, .events = POLLIN});
  std::vector<std::size_t> readable;
  if (poll(watched.data(), watched.size(), milliseconds) <= 0) return readable;
  for (std::size_t index = 0; index < watched.size(); ++index) {
    if (watched[index].revents != 0) readable.push_back(index);
  }
  return readable;
}

std::pair<std::string, std::uint64_t> locate_code(const void* code) {
  Dl_info symbol{};
  link_map* binary = nullptr;
  if (dladdr1(code, &symbol, reinterpret_cast<void**>(&binary), RTLD_DL_LINKMAP) == 0) return {};
  std::error_code ignored;
  const char* const name = binary->l_name[0] != '\0' ? binary->l_name : "/proc/self/exe";
  return {std::filesystem::canonical(name, ignored),
          reinterpret_cast<std::uintptr_t>(code) - binary->l_addr};
}

std::vector<std::string> command_line() {
  std::vector<std::string> words;
  std::ifstream file("/proc/self/cmdline");
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  return words;
}

std::string output_of(const std::vector<std::string>& command) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  auto [source, sink] = socket_pair();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, sink.get(), STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t child = 0;
  const int failure = posix_spawnp(&child, words[0], &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) return {};
  sink = {};

  std::vector<std::byte> bytes;
  const int fd = source.get();
  for (Fd unused; receive(source, bytes, unused);) wait_readable({&fd, 1}, -1);
  waitpid(child, nullptr, 0);
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

bool has_had_threads() {
  // Looked up by name, because glibc has it only from 2.32.
  static const auto* const single =
      static_cast<const char*>(dlsym(RTLD_DEFAULT, "__libc_single_threaded"));
  return single == nullptr || *single == 0;
}

std::string signal_name(int signal) {
  switch (signal) {
    case SIGABRT:
      return "SIGABRT";
    case SIGBUS:
      return "SIGBUS";
    case SIGINT:
      return "SIGINT";
    case SIGKILL:
      return "SIGKILL";
    case SIGSEGV:
      return "SIGSEGV";
    case SIGTERM:
      return "SIGTERM";
    default:
      return fmt::format("signal {}", signal);
  }
}

void adopt_orphans() { checked(prctl(PR_SET_CHILD_SUBREAPER, 1), "prctl"); }

void signal_when_orphaned(int signal) { checked(prctl(PR_SET_PDEATHSIG, signal), "prctl"); }

void remove_openmp_leftovers(std::time_t since) {
  constexpr std::string_view kPrefix = "__KMP_REGISTERED_LIB_";
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/dev/shm", ignored)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kPrefix)) continue;
    pid_t owner = 0;
    std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), owner);
    struct stat file{};
    const bool is_new = lstat(entry.path().c_str(), &file) == 0 && file.st_mtime + 1 >= since;
    const bool is_dead = owner > 0 && kill(owner, 0) < 0 && errno == ESRCH;
    if (file.st_uid == geteuid() && (owner == getpid() || (is_new && is_dead))) {
      std::filesystem::remove(entry.path(), ignored);
    }
  }
}

void at_exit(void (*handler)(int)) {
  on_exit([](int status, void* call) { reinterpret_cast<void (*)(int)>(call)(status); },
          reinterpret_cast<void*>(handler));
}

}  // namespace manyrank::sim::os
