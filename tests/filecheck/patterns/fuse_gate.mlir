// RUN: PATTERN=FuseGate --dce --check-each | filecheck %s

// With silu.
%x = pd_op.data() {name = "swish"} : tensor<4x8xf32>
%z = pd_op.data() {name = "z"} : tensor<4x8xf32>
%a = pd_op.silu(%x) : tensor<4x8xf32>
%y = pd_op.multiply(%z, %a) : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "swish"
// CHECK: pd_op.swiglu(%swish, %z)
// CHECK-NEXT: pir.shadow_output

// -----

// With gelu.
%x = pd_op.data() {name = "gauss"} : tensor<4x8xf32>
%z = pd_op.data() {name = "z"} : tensor<4x8xf32>
%a = pd_op.gelu(%x) {approximate = true} : tensor<4x8xf32>
%y = pd_op.multiply(%z, %a) : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "gauss"
// CHECK: pir.geglu(%gauss, %z) {approximate = true}

// -----

// The other operand is broadcast.
%x = pd_op.data() {name = "broadcast"} : tensor<4x8xf32>
%z = pd_op.data() {name = "z"} : tensor<8xf32>
%a = pd_op.silu(%x) : tensor<4x8xf32>
%y = pd_op.multiply(%z, %a) : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "broadcast"
// CHECK-NOT: swiglu
// CHECK: pir.shadow_output

// -----

// Something else reads the activation.
%x = pd_op.data() {name = "read"} : tensor<4x8xf32>
%z = pd_op.data() {name = "z"} : tensor<4x8xf32>
%a = pd_op.silu(%x) : tensor<4x8xf32>
pir.shadow_output(%a) {output_name = "a"}
%y = pd_op.multiply(%z, %a) : tensor<4x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "read"
// CHECK: pd_op.multiply
