// RUN: ROUNDTRIP

#src = #dist.layout<8xf32, #dist.mesh<[dp = 2]>, [shard(0)]>
#dst = #dist.layout<8xf32, #dist.mesh<[dp = 1], ranks = [2]>, [replicate]>

// CHECK:      #mesh = #dist.mesh<[dp = 1], ranks = [2]>
// CHECK-NEXT: #mesh1 = #dist.mesh<[dp = 2]>
// CHECK-NEXT: #f32_8_R = #dist.layout<8xf32, #mesh, [replicate]>
// CHECK-NEXT: #f32_8_S0_mesh1 = #dist.layout<8xf32, #mesh1, [shard(0)]>

// Ranks outside the target mesh get a null result.
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "x"} : tensor<4xf32>
  %sent = pir.exchange(%x) {dst = #dst, src = #src} : none
})

// CHECK:      pir.program() {ranks = #dist.ranks<[0, 1]>} ({
// CHECK-NEXT:   %x = pd_op.data() {name = "x"} : tensor<4xf32>
// CHECK-NEXT:   %0 = pir.exchange(%x) {dst = #f32_8_R, src = #f32_8_S0_mesh1} : none
// CHECK-NEXT: })

// A rank outside the source mesh gives a null operand.
pir.program() {ranks = #dist.ranks<[2]>} ({
  %null = pir.null() : none
  %received = pir.exchange(%null) {dst = #dst, src = #src} : tensor<8xf32>
})

// CHECK-NEXT: pir.program() {ranks = #dist.ranks<[2]>} ({
// CHECK-NEXT:   %0 = pir.null() : none
// CHECK-NEXT:   %1 = pir.exchange(%0) {dst = #f32_8_R, src = #f32_8_S0_mesh1} : tensor<8xf32>
// CHECK-NEXT: })
