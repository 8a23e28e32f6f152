// RUN: pir-opt --split-input-file --verify-diagnostics %s

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @+1 {{pir.wait needs a collective that has async_op}}
%1 = pir.wait(%x) : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @+1 {{just one pir.wait in its job may read its result}}
%0 = pd_op.all_reduce(%x) {async_op = true} : tensor<4xf32>
%1 = pd_op.tanh(%0) : tensor<4xf32>
%2 = pir.wait(%0) : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @+1 {{pd_op.tanh cannot have async_op}}
%0 = pd_op.tanh(%x) {async_op = true} : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%0 = pd_op.all_gather(%x) {async_op = true, nranks = 2} : tensor<8xf32>
// expected-error @+1 {{pd_op.tanh_ overwrites what pd_op.all_gather is still reading}}
%1 = pd_op.tanh_(%x) : tensor<4xf32>
%2 = pir.wait(%0, %x) : tensor<8xf32>
