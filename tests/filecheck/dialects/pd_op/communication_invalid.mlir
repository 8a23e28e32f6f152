// RUN: pir-opt --split-input-file --verify-diagnostics %s

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{reduce_type 7 is unknown}}
%out = pd_op.all_reduce(%x) {reduce_type = 7} : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{nranks must be positive}}
%out = pd_op.all_gather(%x) {nranks = 0} : tensor<4xf32>

// -----

// No ranks.
%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{needs a positive nranks and a tensor with a dimension}}
%out = pd_op.reduce_scatter(%x) {nranks = 0} : tensor<4xf32>

// -----

// A scalar.
%x = pd_op.data() {name = "x"} : tensor<f32>
// expected-error @below {{needs a positive nranks and a tensor with a dimension}}
%out = pd_op.reduce_scatter(%x) {nranks = 2} : tensor<f32>

// -----

%x = pd_op.data() {name = "x"} : tensor<5xf32>
// expected-error @below {{5 rows do not divide among 2 ranks}}
%out = pd_op.reduce_scatter(%x) {nranks = 2} : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{the attribute 'group' should be a #dist.group}}
%out = pd_op.all_reduce(%x) {group = "dp"} : tensor<4xf32>
