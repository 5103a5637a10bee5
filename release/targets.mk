# What goes onto other machines. docs/deployment.md describes each form.

.PHONY: constraints

# The CPU build of ONNX Runtime, which other platforms and the single file use, follows the GPU build's version.
constraints: $(VENV)/.dev
	{ echo '# The versions that Edge is tested with. `make constraints` writes this from the development environment.'; \
	  $(BIN)/pip list --format=freeze --exclude edge-infer --exclude pip --exclude uv \
	    | sed -E 's/^onnxruntime-gpu(==.*)/onnxruntime\1\n&/'; } > constraints.txt
