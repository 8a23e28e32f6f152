// RUN: ROUNDTRIP

// CHECK:      !list0 = !pir.list<[tensor<2xf32>, tensor<3xf32>]>

// The startup program and the schedule come first.
pir.startup() ({
  %initial = pd_op.full() {value = 0.5} : tensor<2xf32>
  pir.set_parameter(%initial) {parameter_name = "w"}
})
pir.schedule() {avg = true, micro_batches = 4}

// CHECK:      pir.startup() ({
// CHECK-NEXT:   [[initial:%[0-9]+]] = pd_op.full() {value = 0.5} : tensor<2xf32>
// CHECK-NEXT:   pir.set_parameter([[initial]]) {parameter_name = "w"}
// CHECK-NEXT: })
// CHECK-NEXT: pir.schedule() {avg = true, micro_batches = 4}

// Variables.
%w = pir.parameter() {parameter_name = "w"} : tensor<2xf32>
%k = pir.keyword_argument() {name = "k"} : tensor<3xf32>

// CHECK:      %w = pir.parameter() {parameter_name = "w"} : tensor<2xf32>
// CHECK-NEXT: %k = pir.keyword_argument() {name = "k"} : tensor<3xf32>

// Lists.
%list = pir.combine(%w, %k) : !pir.list<[tensor<2xf32>, tensor<3xf32>]>
%first, %second = pir.split(%list) : tensor<2xf32>, tensor<3xf32>
%last = pir.slice(%list) {index = 1} : tensor<3xf32>

// CHECK:      [[list:%[0-9]+]] = pir.combine(%w, %k) : !list0
// CHECK-NEXT: {{%[0-9]+}}, [[second:%[0-9]+]] = pir.split([[list]]) : tensor<2xf32>, tensor<3xf32>
// CHECK-NEXT: [[last:%[0-9]+]] = pir.slice([[list]]) {index = 1} : tensor<3xf32>

// Values that are no tensors.
%nothing = pir.null() : none
%stack = pir.keyword_argument() {name = "stack"} : !pir.opaque<"cf.stack">

// CHECK:      pir.null() : none
// CHECK-NEXT: %stack = pir.keyword_argument() {name = "stack"} : !pir.opaque<"cf.stack">

// Outputs.
pir.shadow_output(%second) {output_name = "second"}
pir.shadow_output(%last) {output_name = "last"}

// CHECK:      pir.shadow_output([[second]]) {output_name = "second"}
// CHECK-NEXT: pir.shadow_output([[last]]) {output_name = "last"}
