// RUN: ROUNDTRIP

// Draws.
%shape = pd_op.full_int_array() {value = [2, 4]} : tensor<2xi64>
%low = pd_op.full() {value = -1.0} : tensor<1xf32>
%high = pd_op.full() {value = 1.0} : tensor<1xf32>
%even = pd_op.uniform(%shape, %low, %high) {dtype = "float64", seed = 3} : tensor<2x4xf64>
%normal = pd_op.gaussian(%shape) {mean = 1.0, std = 0.5} : tensor<2x4xf32>
%bounded = pd_op.truncated_gaussian_random() {a = -0.25, b = 1.0, shape = [2, 4], std = 0.5} : tensor<2x4xf32>

// CHECK:      [[shape:%[0-9]+]] = pd_op.full_int_array() {value = [2, 4]} : tensor<2xi64>
// CHECK-NEXT: [[low:%[0-9]+]] = pd_op.full() {value = -1.0} : tensor<1xf32>
// CHECK-NEXT: [[high:%[0-9]+]] = pd_op.full() {value = 1.0} : tensor<1xf32>
// CHECK-NEXT: pd_op.uniform([[shape]], [[low]], [[high]]) {dtype = "float64", seed = 3} : tensor<2x4xf64>
// CHECK-NEXT: [[normal:%[0-9]+]] = pd_op.gaussian([[shape]]) {mean = 1.0, std = 0.5} : tensor<2x4xf32>
// CHECK-NEXT: pd_op.truncated_gaussian_random() {a = -0.25, b = 1.0, shape = [2, 4], std = 0.5} : tensor<2x4xf32>

// Dropout, with and without a seed.
%seed = pd_op.seed() {seed = 7} : tensor<1xi32>
%p = pd_op.full() {value = 0.25} : tensor<1xf32>
%kept, %mask = pd_op.dropout(%normal, %seed, %p) {mode = "upscale_in_train"} : tensor<2x4xf32>, tensor<2x4xui8>
%dx = pd_op.dropout_grad(%mask, %kept, %p) {mode = "upscale_in_train"} : tensor<2x4xf32>
%null = pir.null() : none
%scaled, %no_mask = pd_op.dropout(%normal, %null, %p) {is_test = true} : tensor<2x4xf32>, none

// CHECK:      [[seed:%[0-9]+]] = pd_op.seed() {seed = 7} : tensor<1xi32>
// CHECK-NEXT: [[p:%[0-9]+]] = pd_op.full() {value = 0.25} : tensor<1xf32>
// CHECK-NEXT: [[kept:%[0-9]+]], [[mask:%[0-9]+]] = pd_op.dropout([[normal]], [[seed]], [[p]]) {mode = "upscale_in_train"} : tensor<2x4xf32>, tensor<2x4xui8>
// CHECK-NEXT: pd_op.dropout_grad([[mask]], [[kept]], [[p]]) {mode = "upscale_in_train"} : tensor<2x4xf32>
// CHECK-NEXT: [[null:%[0-9]+]] = pir.null() : none
// CHECK-NEXT: pd_op.dropout([[normal]], [[null]], [[p]]) {is_test = true} : tensor<2x4xf32>, none



// The fused form keeps no mask.
%sum, %offset = pd_op.fused_dropout_add(%normal, %normal, %seed) {p = 0.25} : tensor<2x4xf32>, tensor<2xi64>
%da, %db = pd_op.fused_dropout_add_grad(%offset, %sum) {p = 0.25} : tensor<2x4xf32>, tensor<2x4xf32>

// CHECK:      [[sum:%[0-9]+]], [[offset:%[0-9]+]] = pd_op.fused_dropout_add([[normal]], [[normal]], [[seed]]) {p = 0.25} : tensor<2x4xf32>, tensor<2xi64>
// CHECK-NEXT: pd_op.fused_dropout_add_grad([[offset]], [[sum]]) {p = 0.25} : tensor<2x4xf32>, tensor<2x4xf32>
