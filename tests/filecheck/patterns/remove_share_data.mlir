// RUN: PATTERN=RemoveShareData --check-each | filecheck %s

// Nothing else uses the value.
%x = pd_op.data() {name = "alone"} : tensor<4x4xf32>
%0 = pd_op.share_data_(%x) : tensor<4x4xf32>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "alone"
// CHECK-NEXT: pir.shadow_output(%alone)

// -----

// Paddle needs a second name for a second output.
%x = pd_op.data() {name = "shared"} : tensor<4x4xf32>
%0 = pd_op.share_data_(%x) : tensor<4x4xf32>
pir.shadow_output(%0) {output_name = "y"}
pir.shadow_output(%x) {output_name = "z"}

// CHECK-LABEL: name = "shared"
// CHECK-NEXT: pd_op.share_data_(%shared)
