#pragma once

// Every call that is particular to one operating system. Failures throw std::system_error.
// Nothing here has a name in the file system, so nothing is left behind when a process dies.

#include <cstddef>
#include <cstdint>
#include <ctime>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace manyrank::sim::os {

// Owns a file descriptor. Children do not inherit it, not even through fork() alone: the end of
// a socket must mean the end of the process that opened it.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd);
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Owns a range of zeroed pages, which take memory only once touched.
class Mapping {
 public:
  Mapping() = default;
  // Shares the first `size` bytes of `file`. With no file, the pages are private.
  Mapping(const Fd& file, std::size_t size);
  Mapping(Mapping&& other) noexcept
      : bytes_(std::exchange(other.bytes_, {})), shared_(other.shared_) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(bytes_, other.bytes_);
    std::swap(shared_, other.shared_);
    return *this;
  }
  ~Mapping();

  // As many bytes as the system allows, up to `size`.
  static Mapping up_to(const Fd& file, std::size_t size);

  [[nodiscard]] std::byte* data() const { return bytes_.data(); }
  [[nodiscard]] std::size_t size() const { return bytes_.size(); }
  // Gives the whole pages within a range back to the system.
  void discard(std::size_t offset, std::size_t size) const;

 private:
  std::span<std::byte> bytes_;
  bool shared_ = false;
};

Fd shared_memory(std::size_t size);

// Local stream sockets, open to the same user only.
std::pair<Fd, std::string> listen_local();
Fd accept_local(const Fd& listener);           // empty if there is nobody, or another user
Fd connect_local(const std::string& address);  // likewise
std::pair<Fd, Fd> socket_pair();

// Sends all of `bytes`, and `attachment` with them. False if the peer is gone.
bool send(const Fd& socket, std::span<const std::byte> bytes, const Fd& attachment = {});
// Appends what has arrived, without blocking. False once the peer is gone and all is read.
bool receive(const Fd& socket, std::vector<std::byte>& bytes, Fd& attachment);
// The positions of the descriptors that can be read, waiting at most `milliseconds` for one.
std::vector<std::size_t> wait_readable(std::span<const int> fds, int milliseconds);

// The loaded binary that holds this code, and the code's address within that file.
std::pair<std::string, std::uint64_t> locate_code(const void* code);
// The return addresses of the calling thread, innermost first.
std::vector<void*> call_stack();
// The words with which this process was started.
std::vector<std::string> command_line();
// What a program writes to standard output; nothing if it cannot run.
std::string output_of(const std::vector<std::string>& command);

// The signal that asks a thread for its stack.
int stack_signal();
// On that signal, a thread appends a line "@OFFSET BINARY" for each of its frames to the file.
void write_stack_on_signal(int file);
// False if the thread is gone.
bool signal_thread(int process, int thread, int signal);
int thread_id();
void seek(const Fd& file, std::size_t offset);

// The CPU time of the calling thread, and of a process.
double thread_cpu_seconds();
double process_cpu_seconds(int process);

// False only if this process has never had a second thread.
bool has_had_threads();
std::string signal_name(int signal);
// Makes this process the parent of its orphaned descendants.
void adopt_orphans();
// Has the signal sent to this process when its parent dies.
void signal_when_orphaned(int signal);
// While this is on, host names are looked up in /etc/hosts only, and no name server is asked.
void resolve_names_locally(bool on);
// Makes a loaded library's getnameinfo() give loopback addresses as numbers, without asking a name
// server. Other addresses, and the rest of the process, are looked up as before.
void keep_loopback_numeric(const std::string& library);
// LLVM's OpenMP runtime keeps a file in shared memory for each process, and removes it only on a
// normal exit. This removes the user's ones made since `since`: this process's and dead ones'.
void remove_openmp_leftovers(std::time_t since);
// Calls `handler` with the status when the process ends through exit().
void at_exit(void (*handler)(int status));

// Fills private memory with zeros. Its whole pages take no RAM until they are written again.
void zero_without_touching(std::span<std::byte> bytes);

// Those that this thread may run on.
std::size_t usable_cores();
// Cheaper than steady_clock, and right to a few milliseconds.
double coarse_seconds();

}  // namespace manyrank::sim::os
