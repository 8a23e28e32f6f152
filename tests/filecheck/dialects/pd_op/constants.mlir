// RUN: ROUNDTRIP

// A feed, a variable and an output.
%x = pd_op.data() {dtype = "bfloat16", name = "x", shape = [-1, 4]} : tensor<?x4xbf16>
%step = pd_op.data() {name = "step", persistable = true} : tensor<i64>
%fetched = pd_op.fetch(%x) {col = 1, name = "y"} : tensor<?x4xbf16>

// CHECK:      %x = pd_op.data() {dtype = "bfloat16", name = "x", shape = [-1, 4]} : tensor<?x4xbf16>
// CHECK-NEXT: %step = pd_op.data() {name = "step", persistable = true} : tensor<i64>
// CHECK-NEXT: pd_op.fetch(%x) {col = 1, name = "y"} : tensor<?x4xbf16>

// Constants.
%halves = pd_op.full() {dtype = "float32", place = "cpu", shape = [2, 4], value = 0.5} : tensor<2x4xf32>
%flag = pd_op.full() {value = true} : tensor<i1>
%axes = pd_op.full_int_array() {dtype = "int32", value = [0, -1]} : tensor<2xi32>
%no_axes = pd_op.full_int_array() {value = []} : tensor<0xi64>

// CHECK:      pd_op.full() {dtype = "float32", place = "cpu", shape = [2, 4], value = 0.5} : tensor<2x4xf32>
// CHECK-NEXT: pd_op.full() {value = true} : tensor<i1>
// CHECK-NEXT: pd_op.full_int_array() {dtype = "int32", value = [0, -1]} : tensor<2xi32>
// CHECK-NEXT: pd_op.full_int_array() {value = []} : tensor<0xi64>
