// RUN: OPT --prune-ranks | filecheck %s

// Each stage sets only its own weights, and state that nothing reads goes with its initialiser.
#first = #dist.mesh<[a = 1]>
#second = #dist.mesh<[a = 1], ranks = [1]>
pir.startup() ({
  %0 = pd_op.full() {value = 1.0} : tensor<4xf32>
  pir.set_parameter(%0) {parameter_name = "w0"}
  %1 = pd_op.full() {value = 2.0} : tensor<4xf32>
  pir.set_parameter(%1) {parameter_name = "w1"}
  %2 = pd_op.full() {value = 3.0} : tensor<4xf32>
  pir.shadow_output(%2) {output_name = "unread"}
})
%w0 = pir.parameter() {parameter_name = "w0"} : !dist.tensor<4xf32, #first, [replicate]>
%w1 = pir.parameter() {parameter_name = "w1"} : !dist.tensor<4xf32, #second, [replicate]>
%unread = pd_op.data() {name = "unread", persistable = true} : !dist.tensor<4xf32, #second, [replicate]>
%0 = dist.reshard(%w0) : !dist.tensor<4xf32, #second, [replicate]>
%1 = pd_op.add(%0, %w1) : tensor<4xf32>
pir.shadow_output(%1) {output_name = "y"}

// CHECK-LABEL: #dist.ranks<[0]>
// CHECK-NEXT:  pir.startup
// CHECK-NEXT:    value = 1.0
// CHECK-NEXT:    parameter_name = "w0"
// CHECK-NEXT:  })
// CHECK-LABEL: #dist.ranks<[1]>
// CHECK-NEXT:  pir.startup
// CHECK-NEXT:    value = 2.0
// CHECK-NEXT:    parameter_name = "w1"
// CHECK-NEXT:  })
// CHECK-NOT:   unread
