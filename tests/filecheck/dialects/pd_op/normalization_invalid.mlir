// RUN: pir-opt --split-input-file --verify-diagnostics %s

%x = pd_op.data() {name = "x"} : tensor<4xi32>
// expected-error @below {{x should hold floats, not int32}}
%out = pd_op.softmax(%x) : tensor<4xi32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{axis -2 is out of range for a tensor of rank 1}}
%out = pd_op.log_softmax(%x) {axis = -2} : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x4xi32>
// expected-error @below {{x should hold floats, not int32}}
%y, %mean, %variance = pd_op.layer_norm(%x) : tensor<2x4xi32>, tensor<2xf32>, tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<f32>
// expected-error @below {{x needs at least one dimension}}
%y, %mean, %variance = pd_op.layer_norm(%x) : tensor<f32>, tensor<f32>, tensor<f32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%scale = pd_op.data() {name = "scale"} : tensor<4xi32>
// expected-error @below {{scale should hold floats, not int32}}
%y, %mean, %variance = pd_op.layer_norm(%x, %scale) : tensor<2x4xf32>, tensor<2xf32>, tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%null = pir.null() : none
%bias = pd_op.data() {name = "bias"} : tensor<2xf32>
// expected-error @below {{bias should have shape [4], but is 2xf32}}
%y, %mean, %variance = pd_op.layer_norm(%x, %null, %bias) : tensor<2x4xf32>, tensor<2xf32>, tensor<2xf32>
