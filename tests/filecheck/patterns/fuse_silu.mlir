// RUN: PATTERN=FuseSilu --dce --check-each | filecheck %s

// A tensor times its sigmoid.
%x = pd_op.data() {name = "own"} : tensor<4x8xf32>
%s = pd_op.sigmoid(%x) : tensor<4x8xf32>
%y = pd_op.multiply(%s, %x) : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "own"
// CHECK-NEXT: pd_op.silu(%own)

// -----

// The sigmoid is another tensor's.
%x = pd_op.data() {name = "other"} : tensor<4x8xf32>
%z = pd_op.data() {name = "z"} : tensor<4x8xf32>
%s = pd_op.sigmoid(%z) : tensor<4x8xf32>
%y = pd_op.multiply(%s, %x) : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "other"
// CHECK-NOT: silu
// CHECK: pir.shadow_output
