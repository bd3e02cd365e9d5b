// The stacks and clocks of threads.

#include <execinfo.h>
#include <fmt/format.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <tuple>

#include "manyrank/sim/os.h"

namespace manyrank::sim::os {
namespace {

std::atomic<int> stack_file = -1;

// It allocates, which a handler should not. The job is ending, and the host does not wait long.
void write_stack(int /*signal*/) {
  const int error = errno;
  std::string text;
  for (const void* frame : call_stack()) {
    const auto [binary, offset] = locate_code(static_cast<const char*>(frame) - 1);
    text += fmt::format("@{:x} {}\n", offset, binary);
  }
  std::ignore = write(stack_file, text.data(), text.size());
  errno = error;
}

double seconds_of(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

}  // namespace

std::vector<void*> call_stack() {
  std::vector<void*> frames(128);
  frames.resize(backtrace(frames.data(), static_cast<int>(frames.size())));
  frames.erase(frames.begin());  // this one, which a sanitizer may have made its own
  return frames;
}

int stack_signal() { return SIGRTMIN + 11; }

void write_stack_on_signal(int file) {
  stack_file = file;
  struct sigaction action{};
  action.sa_handler = &write_stack;
  action.sa_flags = SA_RESTART;
  sigaction(stack_signal(), &action, nullptr);
}

bool signal_thread(int process, int thread, int signal) {
  return syscall(SYS_tgkill, process, thread, signal) == 0;
}

int thread_id() { return static_cast<int>(syscall(SYS_gettid)); }

void seek(const Fd& file, std::size_t offset) {
  lseek(file.get(), static_cast<off_t>(offset), SEEK_SET);
}

double thread_cpu_seconds() { return seconds_of(CLOCK_THREAD_CPUTIME_ID); }

double process_cpu_seconds(int process) {
  clockid_t clock{};
  return clock_getcpuclockid(process, &clock) == 0 ? seconds_of(clock) : 0;
}

}  // namespace manyrank::sim::os
