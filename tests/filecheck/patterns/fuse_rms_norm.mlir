// RUN: PATTERN=FuseRmsNorm --dce --check-each | filecheck %s

// With the reciprocal root.
%x = pd_op.data() {name = "plain"} : tensor<4x8xf32>
%z = pd_op.data() {name = "z"} : tensor<4x8xf32>
%s = pd_op.square(%x) : tensor<4x8xf32>
%axis = pd_op.full_int_array() {value = [-1]} : tensor<1xi64>
%m = pd_op.mean(%s, %axis) {keepdim = true} : tensor<4x1xf32>
%epsilon = pd_op.full() {value = 0.25} : tensor<f32>
%v = pd_op.add(%m, %epsilon) : tensor<4x1xf32>
%r = pd_op.rsqrt(%v) : tensor<4x1xf32>
%y = pd_op.multiply(%x, %r) : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "plain"
// CHECK: pd_op.rms_norm(%plain, %{{.*}}) {epsilon = 0.25, normalized_shape = [8]}
// CHECK-NEXT: pir.shadow_output

// -----

// As a quotient, with the square as a product.
%x = pd_op.data() {name = "quotient"} : tensor<4x8xf32>
%z = pd_op.data() {name = "z"} : tensor<4x8xf32>
%s = pd_op.multiply(%x, %x) : tensor<4x8xf32>
%axis = pd_op.full_int_array() {value = [-1]} : tensor<1xi64>
%m = pd_op.mean(%s, %axis) {keepdim = true} : tensor<4x1xf32>
%epsilon = pd_op.full() {value = 0.25} : tensor<f32>
%v = pd_op.add(%m, %epsilon) : tensor<4x1xf32>
%r = pd_op.sqrt(%v) : tensor<4x1xf32>
%y = pd_op.divide(%x, %r) : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "quotient"
// CHECK: pd_op.rms_norm(%quotient,

// -----

// The mean is over the rows.
%x = pd_op.data() {name = "rows"} : tensor<4x8xf32>
%z = pd_op.data() {name = "z"} : tensor<4x8xf32>
%s = pd_op.square(%x) : tensor<4x8xf32>
%axis = pd_op.full_int_array() {value = [0]} : tensor<1xi64>
%m = pd_op.mean(%s, %axis) {keepdim = true} : tensor<1x8xf32>
%epsilon = pd_op.full() {value = 0.25} : tensor<f32>
%v = pd_op.add(%m, %epsilon) : tensor<1x8xf32>
%r = pd_op.rsqrt(%v) : tensor<1x8xf32>
%y = pd_op.multiply(%x, %r) : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "rows"
// CHECK-NOT: rms_norm
// CHECK: pir.shadow_output

// -----

// Another tensor is scaled.
%x = pd_op.data() {name = "other"} : tensor<4x8xf32>
%z = pd_op.data() {name = "z"} : tensor<4x8xf32>
%s = pd_op.square(%x) : tensor<4x8xf32>
%axis = pd_op.full_int_array() {value = [-1]} : tensor<1xi64>
%m = pd_op.mean(%s, %axis) {keepdim = true} : tensor<4x1xf32>
%epsilon = pd_op.full() {value = 0.25} : tensor<f32>
%v = pd_op.add(%m, %epsilon) : tensor<4x1xf32>
%r = pd_op.rsqrt(%v) : tensor<4x1xf32>
%y = pd_op.multiply(%z, %r) : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "other"
// CHECK-NOT: rms_norm
// CHECK: pir.shadow_output

// -----

// The root multiplies.
%x = pd_op.data() {name = "root"} : tensor<4x8xf32>
%z = pd_op.data() {name = "z"} : tensor<4x8xf32>
%s = pd_op.square(%x) : tensor<4x8xf32>
%axis = pd_op.full_int_array() {value = [-1]} : tensor<1xi64>
%m = pd_op.mean(%s, %axis) {keepdim = true} : tensor<4x1xf32>
%epsilon = pd_op.full() {value = 0.25} : tensor<f32>
%v = pd_op.add(%m, %epsilon) : tensor<4x1xf32>
%r = pd_op.sqrt(%v) : tensor<4x1xf32>
%y = pd_op.multiply(%x, %r) : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "root"
// CHECK-NOT: rms_norm
// CHECK: pir.shadow_output

// -----

// No gradient flows through the variance.
%x = pd_op.data() {name = "stopped"} : tensor<4x8xf32>
%z = pd_op.data() {name = "z"} : tensor<4x8xf32>
%s = pd_op.square(%x) : tensor<4x8xf32>
%axis = pd_op.full_int_array() {value = [-1]} : tensor<1xi64>
%m = pd_op.mean(%s, %axis) {keepdim = true, stop_gradient = [true]} : tensor<4x1xf32>
%epsilon = pd_op.full() {value = 0.25} : tensor<f32>
%v = pd_op.add(%m, %epsilon) : tensor<4x1xf32>
%r = pd_op.rsqrt(%v) : tensor<4x1xf32>
%y = pd_op.multiply(%x, %r) : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "stopped"
// CHECK-NOT: rms_norm
// CHECK: pir.shadow_output
