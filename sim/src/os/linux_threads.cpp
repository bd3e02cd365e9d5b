// The stacks and clocks of threads.

#include <dlfcn.h>
#include <execinfo.h>
#include <fmt/format.h>
#include <link.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <climits>
#include <csignal>
#include <thread>
#include <tuple>

#include "manyrank/sim/os.h"

namespace manyrank::sim::os {
namespace {

std::atomic<int> stack_file = -1;
std::atomic<int> handlers_running = 0;

std::array<char, PATH_MAX> program_path{};

// A handler, so it allocates nothing.
void write_stack(int /*signal*/) {
  ++handlers_running;
  const int error = errno;
  std::array<void*, 128> frames{};
  const int count = backtrace(frames.data(), frames.size());
  for (const void* frame : std::span(frames).first(count)) {
    const char* const call = static_cast<const char*>(frame) - 1;
    Dl_info symbol{};
    link_map* binary = nullptr;
    if (dladdr1(call, &symbol, reinterpret_cast<void**>(&binary), RTLD_DL_LINKMAP) == 0) continue;
    std::array<char, PATH_MAX + 32> line{};
    const char* const end =
        fmt::format_to_n(line.data(), line.size(), "@{:x} {}\n",
                         reinterpret_cast<std::uintptr_t>(call) - binary->l_addr,
                         binary->l_name[0] != '\0' ? binary->l_name : program_path.data())
            .out;
    std::ignore = write(stack_file, line.data(), end - line.data());
  }
  errno = error;
  --handlers_running;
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
  // The first backtrace loads the unwinder, which a handler must not.
  [[maybe_unused]] static const bool prepared =
      !call_stack().empty() &&
      readlink("/proc/self/exe", program_path.data(), program_path.size() - 1) > 0;
  stack_file = file;
  while (handlers_running != 0) std::this_thread::yield();  // the caller may close the last file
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

std::size_t usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

double coarse_seconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

}  // namespace manyrank::sim::os
