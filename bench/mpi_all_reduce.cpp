// Open MPI's side of the C++ rows. Prints the median seconds of a float32 all-reduce of 1 KiB, then
// of 32 MiB.

#include <mpi.h>

#include <algorithm>
#include <iostream>
#include <vector>

int main() {
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (const auto& [count, calls] : {std::pair(256, 2000), {8 << 20, 1}}) {
    const std::vector<float> in(count, 0.01F);
    std::vector<float> out(count);
    std::vector<double> times(7);
    for (double& time : times) {
      MPI_Barrier(MPI_COMM_WORLD);
      const double start = MPI_Wtime();
      for (int call = 0; call < calls; ++call) {
        MPI_Allreduce(in.data(), out.data(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      }
      MPI_Barrier(MPI_COMM_WORLD);
      time = (MPI_Wtime() - start) / calls;
    }
    std::ranges::sort(times);
    if (rank == 0) std::cout << times[times.size() / 2] << "\n";
  }
  MPI_Finalize();
}
