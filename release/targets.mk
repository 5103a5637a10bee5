# What goes onto other machines. docs/deployment.md describes each form.

RELEASE := build/release
WHEEL := $$(echo dist/edge_infer-*.whl)
PINNED := --quiet --constraint constraints.txt
CHECK_INSTALL := $(BIN)/python -m release.check_install --python $(PYTHON)

.PHONY: constraints wheel check-wheel check-packages binary check-binary bundle check-bundle

# The CPU build of ONNX Runtime, which other platforms and the single file use, follows the GPU build's version.
# The CUDA libraries are only resolved, since most machines that run this do not have them.
constraints: $(VENV)/.dev
	{ echo '# The versions that Edge is tested with. `make constraints` writes this from the development environment.'; \
	  $(BIN)/pip list --format=freeze --exclude edge-infer --exclude pip --exclude uv \
	    | sed -E -e '/^nvidia-(cu|nv)/d' -e 's/^onnxruntime-gpu(==.*)/onnxruntime\1\n&/'; } > constraints.txt
	echo '# What `[cuda]` brings.' >> constraints.txt
	$(BIN)/pip install --dry-run --ignore-installed --constraint constraints.txt 'onnxruntime-gpu[cuda,cudnn]' \
	    | sed -n 's/^Would install //p' | tr ' ' '\n' | sed -nE 's/^(nvidia-.*)-/\1==/p' >> constraints.txt

# The wheel is built from the sdist, so nothing stale in the checkout gets into it, and the sdist is shown to be whole.
wheel:
	rm -f dist/edge_infer-*
	$(PYTHON) -m venv --clear $(RELEASE)/wheel
	$(RELEASE)/wheel/bin/pip install --quiet build
	$(RELEASE)/wheel/bin/pyproject-build --quiet --outdir dist

check-wheel: wheel $(VENV)/.dev
	$(CHECK_INSTALL) $(WHEEL)

check-packages: check-wheel
	$(CHECK_INSTALL) dist/edge_infer-*.tar.gz
	$(CHECK_INSTALL) git+file://$(CURDIR)

binary: wheel
	$(PYTHON) -m venv --clear $(RELEASE)/binary
	$(RELEASE)/binary/bin/pip install $(PINNED) "$(WHEEL)[hub,vision,text]" pyinstaller==6.22.3
	$(RELEASE)/binary/bin/pip uninstall --quiet --yes onnxruntime-gpu onnxruntime
	$(RELEASE)/binary/bin/pip install $(PINNED) onnxruntime
	$(RELEASE)/binary/bin/pyinstaller --log-level WARN --clean --workpath $(RELEASE)/binary/work release/edge.spec
	@ls -l dist/edge

check-binary: binary $(VENV)/.dev
	$(BIN)/pytest release/check_binary.py

bundle: wheel
	rm -rf dist/bundle
	$(RELEASE)/wheel/bin/pip wheel $(PINNED) --wheel-dir dist/bundle "$(WHEEL)[cuda,vision,text]"
	@du -sh dist/bundle

check-bundle: bundle $(VENV)/.dev
	$(CHECK_INSTALL) --offline dist/bundle 'edge-infer[cuda,vision,text]'
