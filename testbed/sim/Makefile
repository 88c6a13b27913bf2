# Builds the simulator's faces into .deps/sim.
DEPS := ../../.deps
OUT := $(DEPS)/sim
CORE := device.c stream.c event.c memory.c capture.c kernel.c compiler.c
BUILD = $(CC) -std=gnu11 -O1 -g -Wall -Wextra -Werror -fPIC -shared -pthread -Wl,-z,defs,-Bsymbolic \
	-isystem $(wildcard $(DEPS)/cuda/targets/*/include) -o $@ $(filter %.c,$^) -Wl,--version-script=$@.exports -ldl
HIP := -D__HIP_PLATFORM_AMD__ -isystem $(DEPS)/hip-headers/include
CUBLAS := $(addprefix -isystem ,$(wildcard $(DEPS)/cublas/targets/*/include))
NCCL := $(if $(CUBLAS),$(if $(wildcard $(DEPS)/nccl/.ready),nccl.c nccl_job.c nccl_job.h))
LIBRARIES := $(CUBLAS) -isystem $(DEPS)/nccl/include
OWN := sim_*; backplane_emulation;

all: $(if $(wildcard $(DEPS)/cuda/.ready),$(OUT)/libcuda.so.1 $(OUT)/libcuda-bare.so $(if $(wildcard $(DEPS)/hip-headers/.ready),$(OUT)/libamdhip64.so $(OUT)/libamdhip64-bare.so))

$(OUT)/libcuda.so.1: $(CORE) $(if $(CUBLAS),cublas.c) $(NCCL) sim.h prelude.h | $(OUT)
	@echo '{ global: cu*; nvrtc*; nccl*; $(OWN) local: *; };' >$@.exports
	$(BUILD) $(LIBRARIES)

# A driver with no compiler, cuBLAS or NCCL in it, as real ones are.
$(OUT)/libcuda-bare.so: $(CORE) sim.h prelude.h | $(OUT)
	@echo '{ global: cu*; $(OWN) local: *; };' >$@.exports
	$(BUILD)

$(OUT)/libamdhip64.so: $(CORE) hip.c amd.c $(NCCL) sim.h prelude.h | $(OUT)
	@echo '{ global: hip*; nccl*; $(OWN) local: *; };' >$@.exports
	$(BUILD) $(HIP) $(LIBRARIES)

# A runtime that lacks some optional symbols.
$(OUT)/libamdhip64-bare.so: $(CORE) hip.c amd.c sim.h prelude.h | $(OUT)
	@echo '{ global: hip*; $(OWN) local: hipStreamCreateWithPriority; hipUserObjectCreate; hipMemCreate; *; };' >$@.exports
	$(BUILD) $(HIP)

$(OUT):
	mkdir -p $@
