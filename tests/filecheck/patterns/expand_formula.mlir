// RUN: PATTERN=ExpandFormula --check-each | filecheck %s

// An op becomes its formula.
%x = pd_op.data() {name = "gated"} : tensor<4x8xf32>
%z = pd_op.data() {name = "z"} : tensor<4x8xf32>
%y = pir.geglu(%x, %z) : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "gated"
// CHECK: %[[GATE:.*]] = pd_op.gelu(%gated)
// CHECK-NEXT: pd_op.multiply(%[[GATE]], %z)

// -----

// So does a fused loss.
%x = pd_op.data() {name = "loss"} : tensor<2x4x8xf32>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x6xf32>
%label = pd_op.data() {name = "label"} : tensor<2x4xi64>
%none = pir.null() : none
%rows, %s, %a, %b, %c = pir.linear_cross_entropy(%x, %w, %none, %label) {label_smoothing = 0.1} : tensor<2x4xf32>, tensor<2x4xf32>, none, none, none
%axis = pd_op.full_int_array() {value = []} : tensor<0xi64>
%y = pd_op.sum(%rows, %axis) : tensor<f32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "loss"
// CHECK: pd_op.matmul(%loss, %w)
// CHECK: pd_op.exp
// CHECK: pd_op.log
