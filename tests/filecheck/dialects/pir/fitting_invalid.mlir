// RUN: pir-opt --split-input-file --verify-diagnostics %s

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @+1 {{just one pir.wait in its job may read its result}}
%0 = pir.offload(%x) {async_op = true} : tensor<4xf32>
%1 = pd_op.tanh(%0) : tensor<4xf32>
%2 = pir.wait(%0, %x) : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%0 = pir.offload(%x) {async_op = true} : tensor<4xf32>
// expected-error @+1 {{pd_op.tanh_ overwrites what pir.offload is still reading}}
%1 = pd_op.tanh_(%x) : tensor<4xf32>
%2 = pir.wait(%0, %x) : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @+1 {{has no dimension 1}}
%0 = pir.tiled(%x) {count = 2, dims = [1]} : tensor<4xf32> ({
  %1 = pd_op.tanh(%x) : tensor<4xf32>
  pir.yield(%1)
})
