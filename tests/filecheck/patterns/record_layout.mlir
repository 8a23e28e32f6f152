// RUN: PATTERN=RecordLayout --check-each | filecheck %s

// Inputs and outputs keep their global type.
#mesh = #dist.mesh<[a = 2]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "placed"} : !s
  pir.shadow_output(%x) {output_name = "y"}
})

// CHECK-LABEL: name = "placed"
// CHECK-NEXT: {layout = #f32_4x4_S0, output_name = "y"}

// -----

// One device has no layout.
%x = pd_op.data() {name = "plain"} : tensor<4x4xf32>
pir.shadow_output(%x) {output_name = "y"}

// CHECK-LABEL: name = "plain"
// CHECK-NEXT: pir.shadow_output(%plain) {output_name = "y"}
