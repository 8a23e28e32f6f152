// RUN: pir-opt --split-input-file --verify-diagnostics %s

%shape = pd_op.full_int_array() {value = [-1, 4]} : tensor<2xi64>
// expected-error @below {{the shape [-1, 4] holds a negative size}}
%out = pd_op.gaussian(%shape) : tensor<?x4xf32>

// -----

// expected-error @below {{it needs a < b and std > 0, but has a=3.0, b=2.0 and std=1.0}}
%out = pd_op.truncated_gaussian_random() {a = 3.0} : tensor<4xf32>

// -----

// expected-error @below {{it needs a < b and std > 0, but has a=-2.0, b=2.0 and std=0.0}}
%out = pd_op.truncated_gaussian_random() {std = 0.0} : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xi32>
%null = pir.null() : none
%p = pd_op.full() {value = 0.5} : tensor<1xf32>
// expected-error @below {{x should hold floats, not int32}}
%out, %mask = pd_op.dropout(%x, %null, %p) : tensor<4xi32>, tensor<4xui8>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%null = pir.null() : none
%p = pd_op.full() {value = 0.5} : tensor<1xf32>
// expected-error @below {{mode should be upscale_in_train or downgrade_in_infer, not 'upscale'}}
%out, %mask = pd_op.dropout(%x, %null, %p) {mode = "upscale"} : tensor<4xf32>, tensor<4xui8>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%seed = pd_op.data() {name = "seed"} : tensor<2xi32>
%p = pd_op.full() {value = 0.5} : tensor<1xf32>
// expected-error @below {{seed_tensor is 2xi32, not one number}}
%out, %mask = pd_op.dropout(%x, %seed, %p) : tensor<4xf32>, tensor<4xui8>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
%null = pir.null() : none
%p = pd_op.full() {value = 1.5} : tensor<1xf32>
// expected-error @below {{p is 1.5, which is not a probability}}
%out, %mask = pd_op.dropout(%x, %null, %p) : tensor<4xf32>, tensor<4xui8>

// -----

// Only inference does without a mask.
%null = pir.null() : none
%dout = pd_op.data() {name = "dout"} : tensor<4xf32>
%p = pd_op.full() {value = 0.5} : tensor<1xf32>
// expected-error @below {{the mask is null, but out_grad is 4xf32}}
%out = pd_op.dropout_grad(%null, %dout, %p) : tensor<4xf32>

// -----

%mask = pd_op.data() {name = "mask"} : tensor<3xui8>
%dout = pd_op.data() {name = "dout"} : tensor<4xf32>
%p = pd_op.full() {value = 0.5} : tensor<1xf32>
// expected-error @below {{the mask is 3xui8, but out_grad is 4xf32}}
%out = pd_op.dropout_grad(%mask, %dout, %p) : tensor<4xf32>
