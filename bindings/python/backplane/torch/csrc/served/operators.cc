#include "operators.h"

#include <torch/library.h>

#include <deque>
#include <list>
#include <set>

#include "call.h"

namespace bp {
namespace {

// A spare rehearses no more requests than this, and those are the earliest.
constexpr size_t kMostScenes = 4096;

// A request that has had a plan, with the sizes of its operands in the place of their memory.
struct Scene {
  Request request;
  std::vector<int64_t> sizes;
  // It is set while a spare rehearses it, and stays set if that has lost the spare.
  std::atomic<bool> is_suspect{};
};

// What one device has served.
struct Service {
  // The mutex guards the other fields, and is held while the serving link is in use. No thread waits for it with the GIL.
  std::mutex mutex;
  // They are the links of the live device, and of a spare that has finished rehearsing.
  std::list<Link> links;
  // The scenes are only ever added to. The set has their texts.
  std::deque<Scene> scenes;
  std::set<std::string> texts;
};

struct Serving {
  std::string runner;
  bool is_isolated = false;
  Service services[std::numeric_limits<c10::DeviceIndex>::max()];
  // A linked runner changes PyTorch's globals for the time of an operator, so this lets only one device run one.
  std::mutex linked_mutex;
  // They register the operators, by their names without the mark of one that works in place. The GIL guards them.
  std::map<std::string, torch::Library> families;
} &serving = *new Serving;

thread_local bool is_pausing;

std::string family_of(std::string name) { return name.ends_with("_") && !name.ends_with("__") ? name.substr(0, name.size() - 1) : name; }

bool runs_by_stream() { return served == Kernels::kCPU; }

// It needs the service's mutex.
Link &live_link(c10::DeviceIndex index) {
  std::list<Link> &links = serving.services[index].links;
  backplane_handle life = device(index).handle;
  auto found = std::ranges::find(links, life, &Link::device);
  return found != links.end() ? *found : links.emplace_back(index, life, serving.runner, runs_by_stream());
}

// It needs the service's mutex.
void remember(Service &service, const Call &call, const c10::OperatorHandle &op) {
  // Zeros would fail an assertion in these. Any other such operator costs one spare, and is then left out as a suspect.
  const std::string &name = op.schema().name();
  if (service.scenes.size() >= kMostScenes || name.find("assert") != std::string::npos || name == "aten::multinomial") return;
  if (!service.texts.insert(call.request.text).second) return;
  Scene &scene = service.scenes.emplace_back();
  scene.request = call.request, scene.request.random = {};
  for (const c10::Storage &storage : call.storages) scene.sizes.push_back(storage.nbytes());
}

// Two runs give the request a plan on the spare too.
void play(const Scene &scene, c10::DeviceIndex index, Link &link, backplane_handle stream) {
  Request request = scene.request;
  std::vector<c10::DataPtr> blocks;
  for (size_t i = 0; i < scene.sizes.size(); i++) {
    if (scene.sizes[i] == 0) continue;
    blocks.push_back(allocate_on(index, link.device, stream, scene.sizes[i], &request.operands[i].memory));
    BP_CALL(tensor_fill(range_of(blocks.back().get(), scene.sizes[i]), stream, "", 1));
  }
  for (int i = 0; i < 2; i++) {
    std::vector<c10::Storage> lent;
    link.run(request, stream, 0, lent);
  }
  BP_CALL(synchronize(stream));
}

}  // namespace

void serve_with(const std::string &runner, Kernels kernels, bool is_isolated) {
  serving.runner = runner, serving.is_isolated = is_isolated, served = kernels;
  // An operator that has a kernel for every device would not reach the fallback. That kernel is made of other operators, so it is
  // slower than the hardware's own, and may round in another way.
  c10::Dispatcher &dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName &name : dispatcher.getAllOpNames()) {
    std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) continue;
    bool has_own = op->hasKernelForDispatchKey(kernels == Kernels::kCUDA ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
    if (!has_own && name.name != "aten::clone") continue;
    auto family = serving.families.try_emplace(family_of(name.name), torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
    family.first->second.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<fall_back>());
  }
}

void stop_serving(const std::string &name) { serving.families.erase(family_of("aten::" + name)); }

bool serve(const c10::OperatorHandle &op, torch::jit::Stack &stack) try {
  before_call(); // It says what is wrong in a child of fork.
  Call call(op, stack);
  c10::Stream stream = c10::impl::getDeviceGuardImpl(kType)->getStream({kType, call.device});
  const Plan *plan;
  without_gil([&] {
    Pause others(call.device);
    if (call.generator) {
      std::lock_guard hold(call.generator->mutex()); // A thread may wait for it with the GIL, so it is not held any longer.
      call.request.random = philox_of(*call.generator);
    }
    Link &link = live_link(call.device);
    std::vector<c10::Storage> lent;
    plan = link.run(call.request, stream_of(stream), stream.id(), lent);
    if (link.has_planned()) remember(serving.services[call.device], call, op);
    if (plan) call.finish(*plan, lent);
  });
  return plan;
} catch (const wire::Unsupported &) {
  return false;
}

Pause::Pause(c10::DeviceIndex index) {
  TORCH_CHECK(!is_pausing, "a signal's handler or a finalizer cannot run an operator on the device while it interrupts another");
  if (!serving.is_isolated && served == Kernels::kCUDA) all_devices_ = std::unique_lock(serving.linked_mutex);
  device_ = std::unique_lock(serving.services[index].mutex);
  is_pausing = true;
}

Pause::~Pause() { is_pausing = false; }

void rehearse(c10::DeviceIndex index, backplane_handle spare) {
  Service &service = serving.services[index];
  std::vector<Scene *> scenes;
  {
    std::lock_guard hold(service.mutex);
    for (Scene &scene : service.scenes) scenes.push_back(&scene);
  }
  std::list<Link> made;
  Link &link = made.emplace_back(index, spare, serving.runner, runs_by_stream());
  Handle stream;
  BP_CALL(stream_default(spare, stream.out()));
  link.open(stream);
  for (Scene *scene : scenes) {
    if (scene->is_suspect.exchange(true)) continue;
    try {
      play(*scene, index, link, stream);
    } catch (const c10::Error &) { // The spare is still usable, and only that request stays slow at first.
    }
    scene->is_suspect = false;
  }
  BP_CALL(device_empty_cache(spare));
  drop_lost_links(index);
  std::lock_guard hold(service.mutex);
  link.leave_stream();
  service.links.splice(service.links.end(), made);
}

void drop_lost_links(c10::DeviceIndex index) {
  Pause others(index);
  serving.services[index].links.remove_if([](const Link &link) { return backplane_device_check(link.device) != 0; });
}

}  // namespace bp
