# Lets compiled code read the hot msgspec Structs in place, where a lookup by name would cost a hundred instructions.
# CPython lays slots out in the order of their names. The import checks each size, and a test checks each place.

cdef extern from *:
    """
    #define SLOTS(count) typedef struct { PyObject_HEAD PyObject *at[count]; } Slots##count;
    SLOTS(4) SLOTS(5) SLOTS(6) SLOTS(7) SLOTS(8) SLOTS(12)
    """

    ctypedef class edge.core.tensors.Tensor [object Slots4, check_size error]:
        cdef object data "at[0]", datatype "at[1]", name "at[2]", shape "at[3]"

    ctypedef class edge.core.tensors.TensorSpec [object Slots6, check_size error]:
        cdef object datatype "at[1]", name "at[2]", shape "at[4]"

    ctypedef class edge.core.tensors.Signature [object Slots6, check_size error]:
        cdef object inputs "at[1]", outputs "at[2]", shares_rows "at[4]", text_only "at[5]"

    ctypedef class edge.core.inference.InferRequest [object Slots12, check_size error]:
        cdef object binary_outputs "at[0]", headers "at[1]", id "at[2]", inputs "at[3]", method "at[4]"
        cdef object model "at[5]", outputs "at[6]", priority "at[8]", sequence "at[9]"
        cdef object timeout_s "at[10]", version "at[11]"

    ctypedef class edge.core.inference.ModelFacts [object Slots8, check_size error]:
        cdef object signature "at[5]", task "at[6]"
