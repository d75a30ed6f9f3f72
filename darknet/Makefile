# The one recipe for container and native builds. It expects darknet's unedited source in
# ./source, and links tap.c (and fast.c) around it.
#   STOCK=1       keep darknet's own arithmetic
#   ARCH="86 90"  build for CUDA, for these compute capabilities
CC = gcc
NVCC ?= nvcc

# No -march: the result has to run on any processor. OpenBLAS picks its kernels at run time.
CFLAGS = -Ofast -w -Isource/include -Isource/src
LDLIBS = -lm -pthread -ldl
EXAMPLES = captcha lsd super art tag cifar go rnn segmenter regressor classifier coco yolo \
           detector nightmare instance-segmenter darknet
OBJECTS = tap.o $(EXAMPLES:%=source/examples/%.o) \
          $(patsubst %.c,%.o,$(filter-out %/compare.c,$(wildcard source/src/*.c)))
WRAPPED = network_predict do_nms_sort draw_detections load_image_color letterbox_image \
          load_alphabet save_image

ifneq ($(STOCK),1)
OBJECTS += fast.o
WRAPPED += gemm im2col_cpu rand_normal activate_array load_network
endif

ifdef ARCH
KNOWN := $(patsubst sm_%,%,$(shell $(NVCC) --list-gpu-code))
$(if $(KNOWN),,$(error $(NVCC) does not run. Install the CUDA toolkit))
$(if $(filter-out $(KNOWN),$(ARCH)),$(error This CUDA toolkit cannot build for \
    $(filter-out $(KNOWN),$(ARCH)). Choose --cuda-arch from $(KNOWN)))
CUDA_HOME ?= $(patsubst %/bin/nvcc,%,$(realpath $(shell command -v $(NVCC))))
# The nvcc on the PATH may be a script that calls the real one, which knows its own folder.
REAL_HOME := $(shell $(NVCC) --dryrun -E -x cu /dev/null 2>&1 | sed -n 's|.* _HERE_=\(.*\)/bin$$|\1|p')
TOOLKIT = $(CUDA_HOME) $(filter-out $(CUDA_HOME),$(sort $(REAL_HOME)))
# The toolkit comes first. CUDA_WHEELS, of the same major version, only supply what it lacks.
CUDA_PREFIXES = $(TOOLKIT) $(wildcard $(TOOLKIT:%=%/targets/*)) $(CUDA_WHEELS)
CUDA_LIBRARY = $(firstword $(wildcard $(foreach p,$(CUDA_PREFIXES), \
               $p/lib64/lib$1.so* $p/lib/lib$1.so* $p/lib/*-linux-gnu/lib$1.so*)))
CUDA_LIBRARIES = $(foreach name,cudart cublas curand,$(or $(call CUDA_LIBRARY,$(name)),-l$(name)))
# CUDA 13 dropped cudaThreadSynchronize. The driver's -lcuda is unused, so no driver is needed.
CFLAGS += -DGPU -DcudaThreadSynchronize=cudaDeviceSynchronize $(CUDA_PREFIXES:%=-idirafter %/include)
OBJECTS += $(patsubst %.cu,%.o,$(wildcard source/src/*.cu))
LDLIBS += $(CUDA_LIBRARIES) -lstdc++ \
          $(patsubst %,-Xlinker -rpath=%,$(dir $(filter /%,$(CUDA_LIBRARIES))))
endif

darknet: $(OBJECTS)
	@echo link
	@$(CC) -Ofast $^ -o $@ $(WRAPPED:%=-Wl,--wrap=%) $(LDLIBS)

# The examples hold no layer code, and optimising them would double the build time.
source/examples/%.o: CFLAGS += -O0

# Lets the compiler turn an activation's branch into vector code.
fast.o: CFLAGS += -fsingle-precision-constant

%.o: %.c
	@echo $<
	@$(CC) $(CFLAGS) -c $< -o $@

%.o: %.cu
	@echo $<
	@$(NVCC) -w $(foreach a,$(ARCH),-gencode arch=compute_$a,code=[sm_$a,compute_$a]) \
	    -DGPU -Isource/include -Isource/src $(CUDA_PREFIXES:%=-Xcompiler -idirafter,%/include) \
	    -c $< -o $@
