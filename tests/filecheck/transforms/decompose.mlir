// RUN: OPT --decompose | filecheck %s

%x = pd_op.data() {name = "spelt"} : tensor<4xf32>
%0 = "pd_op.leaky_relu"(%x) {negative_slope = 0.5} : (tensor<4xf32>) -> tensor<4xf32>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "spelt"
// CHECK:      pd_op.greater_than(%spelt,
// CHECK:      value = 0.5
// CHECK-NEXT: pd_op.multiply(%spelt,
// CHECK-NEXT: pd_op.where

// -----

// A mean over a selection needs no dynamic size.
%x = pd_op.data() {name = "selected"} : tensor<4xf32>
%mask = pd_op.isfinite(%x) : tensor<4xi1>
%0 = "pd_op.masked_select"(%x, %mask) : (tensor<4xf32>, tensor<4xi1>) -> tensor<?xf32>
%1 = "pd_op.mean_all"(%0) : (tensor<?xf32>) -> tensor<f32>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: name = "selected"
// CHECK-NOT: masked_select
// CHECK:     pd_op.divide

// -----

%x = pd_op.data() {name = "square"} : tensor<4x4xi32>
// expected-warning @below {{pd_op.diagonal stays an unknown op, because its diagonal is empty}}
%0 = "pd_op.diagonal"(%x) {offset = 4} : (tensor<4x4xi32>) -> tensor<0xi32>

// CHECK-LABEL: name = "square"
// CHECK-NEXT: "pd_op.diagonal"
