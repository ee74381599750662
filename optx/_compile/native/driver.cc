// Runs a generated loop over some leaves, on XLA's own thread pool. `runner.py` makes the calls.
//
// The leaves are cut into chunks of a fixed size, which the threads take in turn. So the results,
// sums included, do not depend on how many threads there are.

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "loop.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

using Loop = void (*)(const Chunk&);

constexpr int64_t kChunk = 1 << 15;    // elements
constexpr int64_t kThreaded = 1 << 17;  // below this many, waking a thread costs more than it saves

// Loops are called by name, since a compiled step may be cached and run in another process.
std::mutex loops_mutex;
std::map<std::string, Loop, std::less<>> loops;

Loop FindLoop(std::string_view name) {
  std::lock_guard<std::mutex> lock(loops_mutex);
  auto found = loops.find(name);
  return found == loops.end() ? nullptr : found->second;
}

// XLA's own loops take subnormal numbers for zero.
struct FlushSubnormals {
#ifdef __SSE__
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

// One call. It outlives the handler, which does not wait for the other threads.
struct Job {
  Loop loop;
  std::vector<void*> inputs, outputs;
  std::vector<double> constants;
  std::vector<std::vector<int64_t>> shapes;
  std::vector<Chunk> chunks;
  std::vector<std::array<double, 3>> sums;  // for each chunk
  void* total = nullptr;                    // where a norm's three sums go
  bool total_is_double = false;
  std::atomic<size_t> next{0}, finished{0};
  ffi::Promise done;

  void Work() {
    FlushSubnormals flush;
    for (size_t i; (i = next++) < chunks.size();) {
      loop(chunks[i]);
      if (++finished == chunks.size()) Finish();
    }
  }

  void Finish() {
    for (int k = 0; total && k < 3; ++k) {
      double sum = 0;
      for (const auto& part : sums) sum += part[k];
      if (total_is_double) {
        static_cast<double*>(total)[k] = sum;
      } else {
        static_cast<float*>(total)[k] = sum;
      }
    }
    done.SetAvailable();
  }
};

// For each leaf, `operands` has the positions of its inputs, of which the first is an array, and
// `constants` has its numbers. The results are the outputs leaf by leaf, or else a norm's sums.
ffi::Future Run(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                std::string_view name, int64_t leaves, ffi::Span<const int64_t> operands,
                ffi::Span<const double> constants, bool sums) {
  auto job = std::make_shared<Job>();
  ffi::Future future(job->done);
  if (!(job->loop = FindLoop(name))) {
    job->done.SetError(ffi::Error::Internal(
        "optx.fused: this step's loop is not loaded. Trace and lower the step in this process."));
    return future;
  }
  for (int64_t position : operands) {
    job->inputs.push_back(args.get<ffi::AnyBuffer>(position)->untyped_data());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    job->outputs.push_back(results.get<ffi::AnyBuffer>(i).value()->untyped_data());
  }
  job->constants.assign(constants.begin(), constants.end());
  job->shapes.resize(leaves);
  if (sums) {
    job->total = job->outputs[0];
    job->total_is_double = results.get<ffi::AnyBuffer>(0).value()->element_type() == ffi::F64;
  }

  int64_t elements = 0;
  for (int64_t leaf = 0; leaf < leaves; ++leaf) {
    auto row = [&](auto& table) { return table.data() + leaf * (table.size() / leaves); };
    const ffi::AnyBuffer first = *args.get<ffi::AnyBuffer>(operands[leaf * operands.size() / leaves]);
    const int64_t size = first.element_count();
    job->shapes[leaf].assign(first.dimensions().begin(), first.dimensions().end());
    for (int64_t begin = 0; begin < size; begin += kChunk) {
      job->chunks.push_back({row(job->inputs), row(job->outputs), row(job->constants),
                             job->shapes[leaf].data(), begin, std::min(size, begin + kChunk)});
    }
    elements += size;
  }
  job->sums.resize(sums ? job->chunks.size() : 0);
  for (size_t i = 0; i < job->sums.size(); ++i) job->chunks[i].sums = job->sums[i].data();

  const int64_t threads = std::min<int64_t>(pool.num_threads(), 1 + elements / kThreaded);
  for (int64_t i = 1; i < threads; ++i) pool.Schedule([job] { job->Work(); });
  job->chunks.empty() ? job->Finish() : job->Work();
  return future;
}

}  // namespace

extern "C" void optx_add_loop(const char* name, Loop loop) {
  std::lock_guard<std::mutex> lock(loops_mutex);
  loops[name] = loop;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(optx_run, Run,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("loop")
                                  .Attr<int64_t>("leaves")
                                  .Attr<ffi::Span<const int64_t>>("operands")
                                  .Attr<ffi::Span<const double>>("constants")
                                  .Attr<bool>("sums"));
