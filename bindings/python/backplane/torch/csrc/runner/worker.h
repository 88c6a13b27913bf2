// The thread on which operators run.
//
// A library call arrives on any thread, and PyTorch keeps cuBLAS's handles and cuDNN's plans for each thread. An operator also has
// to pause while the program allocates memory for it, and the library call must return meanwhile.
#pragma once
#include <condition_variable>
#include <functional>
#include <thread>

#include "hardware.h"

namespace bp::runner {

// The caller and the worker take turns, so what they share needs no lock.
class Worker {
 public:
  // Runs the job, which must not throw, until it ends or pauses.
  void run(std::function<void()> job) {
    if (!std::exchange(started_, true)) std::thread([this] { serve(); }).detach();
    job_ = std::move(job);
    resume();
  }
  void resume() { pass(true), await(false); }
  bool is_paused() const { return job_ != nullptr; }

  // The job calls it, and goes on after the next resume.
  void pause() { pass(false), await(true); }

 private:
  void serve() {
    await(true);
    while (true) {
      job_();
      job_ = nullptr;
      pause();
    }
  }

  void pass(bool to_worker) {
    workers_turn_ = to_worker;
    if (sleepers_ == 0) return;
    std::lock_guard hold(mutex_);
    changed_.notify_all();
  }

  void await(bool as_worker) {
    auto is_my_turn = [&] { return workers_turn_ == as_worker; };
    for (auto end = std::chrono::steady_clock::now() + kSpin; std::chrono::steady_clock::now() < end;)
      for (int i = 0; i < 1000; i++)
        if (is_my_turn()) return;
    std::unique_lock hold(mutex_);
    sleepers_++;
    changed_.wait(hold, is_my_turn);
    sleepers_--;
  }

  std::function<void()> job_;
  bool started_ = false;
  alignas(64) std::atomic<bool> workers_turn_{};
  std::atomic<int> sleepers_{};
  // The mutex keeps a change of turn from slipping between a sleeper's last look and its sleep.
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace bp::runner
