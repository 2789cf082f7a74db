"""Problems and kernels in the forms that other judges take. We wrote them all."""

from pathlib import Path

SOLVE = """#include <cuda_runtime.h>
__global__ void total(const float* left, const float* right, float* sums, int size) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  if (i < size) sums[i] = left[i] + right[i];
}
extern "C" void solve(const float* left, const float* right, float* sums, int size) {
  total<<<(size + 255) / 256, 256>>>(left, right, sums, size);
  cudaDeviceSynchronize();
}
"""

MANY = """#include <vector>
__global__ void unrelated(float* values) { values[0] = 1; }
template <int SIDE>
__global__ void product(int M, int N, int K, float* A, float* B, float* C) {
  const int row = blockIdx.y * SIDE + threadIdx.y, col = blockIdx.x * SIDE + threadIdx.x;
  float sum = 0;
  for (int i = 0; i < K; ++i) sum += A[row * K + i] * B[i * N + col];
  C[row * N + col] = sum;
}
int main() { return std::vector<int>().size(); }
"""
EXTENSION = """#include <torch/extension.h>
#include <c10/cuda/CUDAGuard.h>
void in_another_file(torch::Tensor x);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("other", [](torch::Tensor x) { in_another_file(x); }, "}", py::arg("x"));
}
__global__ void clamp(const float* x, float* out) { out[blockIdx.x] = fmaxf(x[blockIdx.x], 0); }
void relu(torch::Tensor x, torch::Tensor out) {
  const c10::cuda::CUDAGuard guard(x.device());
  clamp<<<x.numel(), 1>>>(x.data_ptr<float>(), out.data_ptr<float>());
}
"""
LAUNCH = (
    "if (m % 8 || n % 8) return cudaErrorNotSupported; product<8><<<dim3(n / 8, m / 8), dim3(8, 8)>>>(m, n, k, a, b, c)"
)

PROBLEM = """import torch

class Model(torch.nn.Module):
    def __init__(self, width, shift_shape):
        super().__init__()
        self.norm = torch.nn.LayerNorm(width)
        self.shift = torch.nn.Parameter(torch.randn(shift_shape))

    def forward(self, x):
        return self.norm(x.relu()) + self.shift

batch_size, width = 1024, 2048 * 2
shift_shape = (1, width)

def get_inputs():
    return [torch.rand(batch_size, width)]

def get_init_inputs():
    return [width, shift_shape]
"""

_MODEL = """
class ModelNew(torch.nn.Module):
    def __init__(self, width, shift_shape):
        super().__init__()
        self.norm = torch.nn.LayerNorm(width)
        self.shift = torch.nn.Parameter(torch.randn(shift_shape))

    def forward(self, x):
        return self.norm(relu(x.cuda())) + self.shift
"""

TRITON_RELU = """import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 4096}), triton.Config({"BLOCK": 8192})], key=["size"])
@triton.jit
def kernel(x, out, size, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.maximum(tl.load(x + i, i < size), 0), i < size)

def relu(x):
    assert x.is_cuda and x.device.type == "cuda" and torch.cuda.is_available()
    x = x.contiguous()
    out = torch.empty(x.shape, device="cuda")
    with torch.cuda.device(x.device):
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
    return out
"""
TRITON_SOLUTION = TRITON_RELU + _MODEL
PLAIN_SOLUTION = "import torch\ndef relu(x): return x.relu()\n" + _MODEL

INLINE_SOLUTION = (
    '''import torch
from torch.utils.cpp_extension import load_inline

kernel = """
__global__ void clamp(const float* x, float* out, int size) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  if (i < size) out[i] = fmaxf(x[i], 0);
}
void start(const float* x, float* out, int size, cudaStream_t stream) {
  clamp<<<size / 256 + 1, 256, 0, stream>>>(x, out, size);
}
"""
host = """#include <torch/extension.h>
#include <c10/cuda/CUDAStream.h>
void start(const float* x, float* out, int size, cudaStream_t stream);
torch::Tensor relu(torch::Tensor x, int more) {
  TORCH_CHECK(x.is_cuda() && x.size(1) % 4 == 0, "the width must be a multiple of 4");
  C10_CUDA_CHECK(cudaSetDevice(x.get_device()));
  C10_CUDA_CHECK(cudaSetDevice(x.device().index()));
  auto out = torch::empty(x.sizes(), torch::device(torch::kCUDA));
  start(x.data_ptr<float>(), out.data_ptr<float>(), x.numel() + more, c10::cuda::getCurrentCUDAStream());
  return out;
}
"""
module = load_inline("relu", host, kernel, functions=["relu"], no_implicit_headers=True)  # which halves the build
def relu(x): return module.relu(x, 0)
'''
    + _MODEL
)

_TASK = """files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "matching.py", "source": "../matching.py"}
tests:
  - {"size": 129, "spread": "narrow", "seed": 1}
  - {"size": 129, "spread": "wide", "seed": 2}
  - {"size": 5000, "spread": "narrow", "seed": 3}
benchmarks:
  - {"size": 16777216, "spread": "narrow", "seed": 4}
"""
_REFERENCE = """import torch
from matching import same

def generate_input(size, spread, seed):
    generator = torch.Generator(device="cuda").manual_seed(seed)
    x = torch.randn(size, device="cuda", generator=generator)
    return x * (100 if spread == "wide" else 1), {"gain": 3}, torch.empty(size, device="cuda")

def ref_kernel(data):
    x, options, out = data
    out[...] = x * options["gain"]
    return out

def check_implementation(data, output):
    return same(output, ref_kernel(data)), "they differ"
"""
SUBMISSION = """from matching import same
def custom_kernel(data):
    x, options, out = data
    return out.copy_(x * options["gain"])
"""


def write_task(parent: Path) -> Path:
    (folder := parent / "triple").mkdir()
    (parent / "matching.py").write_text("def same(one, other): return bool((one == other).all())\n")
    for name, text in {"task.yml": _TASK, "reference.py": _REFERENCE, "submission.py": SUBMISSION}.items():
        (folder / name).write_text(text)
    return folder
