// `torch.ops.demo.total`, whose backward pass launches the extension's float atomics with no Python frame above it.
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

extern "C" void sum(int floats);

struct Total : torch::autograd::Function<Total> {
    static at::Tensor forward(torch::autograd::AutogradContext*, const at::Tensor& x) { return sum(false), x.clone(); }
    static std::vector<at::Tensor> backward(torch::autograd::AutogradContext*, std::vector<at::Tensor> grads) {
        return sum(true), grads;
    }
};

TORCH_LIBRARY_FRAGMENT(demo, library) {
    library.def("total", [](const at::Tensor& x) { return Total::apply(x); });
}
