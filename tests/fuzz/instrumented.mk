# Makes OUT/edge, a copy of the package whose native modules are built with ASan and UBSan.
# The sanitizers' runtime is left out of the link: whoever runs Python preloads it.

MODULES ?= $(basename $(notdir $(wildcard native/*.pyx)))
INCLUDE := $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('include'))")
# Unoptimised code compiles in a third of the time, and keeps every access for the sanitizers to check.
OPTIMISATION ?= -O0
COMMON := -std=c++17 $(OPTIMISATION) -g1 -fPIC -fno-omit-frame-pointer
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize=vptr -fno-sanitize-recover=all \
	-D_GLIBCXX_ASSERTIONS

.SECONDARY:
.DELETE_ON_ERROR:
.PHONY: package

package: $(MODULES:%=$(OUT)/objects/%.so)
	rm -rf $(OUT)/edge
	tar -c --exclude='edge/_native/*.so' --exclude=__pycache__ edge | tar -x -C $(OUT)
	cp $^ $(OUT)/edge/_native/

# The sources are those of the real build. Any run of setup.py brings them up to date.
$(OUT)/objects/cythonized: setup.py $(wildcard native/*.pyx) $(shell find edge -name '*.pxd')
	mkdir -p $(@D)
	$(PYTHON) setup.py --version >/dev/null
	touch $@

build/cython/native/%.cpp: $(OUT)/objects/cythonized ;

$(OUT)/objects/%.so: build/cython/native/%.cpp $(wildcard native/*.h) $(EXTRA_SOURCES) tests/fuzz/instrumented.mk
	mkdir -p $(@D)
	$(CXX) $(COMMON) $(SANITIZERS) $(EXTRA_FLAGS) -Inative -I$(INCLUDE) -c $< -o $(@:.so=.o)
	$(CXX) $(COMMON) -shared $(@:.so=.o) $(EXTRA_SOURCES) -o $@
